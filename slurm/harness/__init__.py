"""A real Slurm cluster in containers, with stand-in GPUs. See docs/contributors/harness.md."""
