"""Record what each Slurm job's GPUs did, in Slurm's own database."""

__version__ = "0.2.0"
