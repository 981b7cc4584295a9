"""Launching kernels and registering operators. The private APIs of torch and Triton stop here."""
