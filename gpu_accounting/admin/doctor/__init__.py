"""gpu-accounting doctor: what can go wrong, each with its cause and remedy. Nothing here changes anything."""
