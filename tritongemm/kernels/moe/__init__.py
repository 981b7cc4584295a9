"""The passes around the GEMMs of a mixture of experts."""
