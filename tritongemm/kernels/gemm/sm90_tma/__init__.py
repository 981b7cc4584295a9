"""The `tma` kernel, for TF32x3 on sm_90 and for floats on Blackwell."""
