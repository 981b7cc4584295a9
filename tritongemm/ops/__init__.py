"""The public operations. Each checks its arguments, plans a `Problem` and launches it."""
