"""The host: its files, processes, mounts and programs, and calls that may hang."""
