"""What acts on users or jobs. It runs from a timer on one host, never in a hook."""
