"""Choosing a tile: the hooks of `@triton.autotune`, the cache, the cost model and the timer."""
