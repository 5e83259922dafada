"""Using what was trained: `eval`, `predict` and `export`."""
