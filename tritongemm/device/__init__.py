"""The device functions that kernels are built from: scheduler, loaders, epilogue and PTX."""
