"""The public functions: check, allocate, pick a kernel."""
