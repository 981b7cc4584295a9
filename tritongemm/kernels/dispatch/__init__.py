"""From a `Problem` to launches: which kernel, which tile, and which passes around it."""
