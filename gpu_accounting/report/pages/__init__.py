"""What each report says, apart from its format."""
