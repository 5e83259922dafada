"""Remedies for kernels that fail. They stand apart from the kernels, so that naming one needs no torch."""

INSTALL_FUSED = (
    "mamba-ssm needs an NVIDIA GPU, nvcc of the major version of torch's CUDA, and on each node: "
    "pip install --no-build-isolation mamba-ssm==2.3.2.post1"
)
TRITON_REMEDY = "At its first use on a GPU, Triton builds a small launcher: apt install gcc python3-dev"
