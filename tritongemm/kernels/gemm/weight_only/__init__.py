"""The `weights` and `weights_tma` kernels: 16-bit activations by int8, int4 or other packed
weights.
"""
