"""`explain` and `tile_configs`."""
