"""Values, arithmetic and configuration. Standard library only."""
