"""The `weights` and `weights_tma` kernels: 16-bit activations by int8, float8 or packed
weights.
"""
