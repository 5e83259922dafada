# The image for infra/kubernetes. In the root of the checkout:
#   docker build --file infra/Dockerfile --tag REGISTRY/orchestrator .
# Its CUDA must be torch's, or extensions do not compile. The nodes need NVIDIA's driver 580 or later.
FROM rayproject/ray:2.61.0-py311-cu130

# DeepSpeed compiles its NVMe ops at their first use.
RUN sudo apt-get update \
    && sudo apt-get install --yes --no-install-recommends build-essential libaio-dev \
    && sudo rm -rf /var/lib/apt/lists/*

ARG SOURCE=/home/ray/finetune-orchestrator
COPY --chown=ray:users constraints.txt $SOURCE/

# mamba-ssm compiles against the installed torch. That is slow, so it comes before the project's source.
RUN pip install --no-cache-dir --constraint $SOURCE/constraints.txt torch ninja packaging setuptools wheel \
    && nvcc --version | grep "release $(python -c 'import torch; print(torch.version.cuda)')"
ARG MAX_JOBS=4
RUN MAMBA_FORCE_BUILD=TRUE pip install --no-cache-dir --no-build-isolation --constraint $SOURCE/constraints.txt \
    mamba-ssm==2.3.2.post1

COPY --chown=ray:users pyproject.toml README.md $SOURCE/
COPY --chown=ray:users orchestrator $SOURCE/orchestrator
RUN pip install --no-cache-dir --constraint $SOURCE/constraints.txt $SOURCE && orchestrator --help
