"""The passes around a convolution. The convolution itself is a GEMM with `device/im2col.py`."""
