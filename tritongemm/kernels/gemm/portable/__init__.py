"""The `pointer` kernel, which runs everywhere."""
