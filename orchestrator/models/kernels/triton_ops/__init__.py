"""Our own Triton kernels. Import them only where they are used, as a CPU run has no need of Triton.

Each launch is a custom op that only fills tensors it is given, and torch code allocates all of them, scratch included.
So the planner traces the very code that runs on a GPU, and no shape rule has to be kept in step with it.
"""
