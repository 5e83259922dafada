"""Frozen weights that stay quantized in memory, and one module for each format that they may be in."""
