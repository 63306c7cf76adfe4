"""A real Slurm cluster in containers, with stand-in GPUs. See docs/harness.md."""
