"""The work behind the gpu-accounting subcommands."""
