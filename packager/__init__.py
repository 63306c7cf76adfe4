"""Make the .deb and the .rpm from the wheel. It needs only the standard library and pip."""
