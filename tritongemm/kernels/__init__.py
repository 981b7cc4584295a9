"""Every Triton kernel, with the host code that launches it."""
