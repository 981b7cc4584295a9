"""Building blocks that run on the GPU, shared by every kernel."""
