"""How records and comments are stored. Pure."""
