"""Slurm's job table and our delivery into it."""
