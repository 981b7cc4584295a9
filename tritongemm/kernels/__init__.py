"""One kernel and its launcher per file."""
