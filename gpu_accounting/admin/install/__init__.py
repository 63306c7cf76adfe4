"""Setting up a host or a node image: a plan is made by reading alone, and then shown and carried out."""
