"""Slurm's commands, files, variables and spellings. Nothing here knows what a GPU measured."""
