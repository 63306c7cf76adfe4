"""Opening and reading GPUs. Each vendor has a folder, behind the protocols of backend.py."""
