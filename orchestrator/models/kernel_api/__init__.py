"""What a kernel is declared with: its record, its needs, its self-check and its shape rule.

The general kernels in `models.kernels` and those of each family in `models.families` both build on this.
"""
