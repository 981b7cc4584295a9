"""The GEMM kernels. Each folder has a kernel, its `configs.py` and its `host.py`."""
