"""What the .deb and the .rpm add to the wheel's code. It is installed as gpu_accounting_runtime."""
