"""`conv2d`, for low-bit networks."""
