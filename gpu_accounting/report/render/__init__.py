"""Drawing a page in each output format."""
