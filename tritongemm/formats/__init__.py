"""Packed tensors: making them, reading them, and storing them."""
