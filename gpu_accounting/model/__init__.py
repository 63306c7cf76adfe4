"""What was measured, and the arithmetic that turns it into figures. Pure."""
