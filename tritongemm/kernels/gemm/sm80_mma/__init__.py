"""The `mma_sync` kernel, for the warp-level MMAs that Triton lacks."""
