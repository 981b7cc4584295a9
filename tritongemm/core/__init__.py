"""Plain data that every layer shares: problems, layouts, types, tiles and GPUs."""
