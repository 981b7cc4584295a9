"""Tiles, and how one is chosen."""
