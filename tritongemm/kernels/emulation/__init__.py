"""The kernels around the int8 GEMMs of emulated float32 and float64."""
