"""`doctor`: trying out what is installed, on every node."""
