"""Slurm's tables and the ledger, through SQLAlchemy."""
