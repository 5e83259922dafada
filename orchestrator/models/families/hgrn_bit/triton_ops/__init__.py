"""This family's Triton kernels, written as `models.kernels.triton_ops` describes."""
