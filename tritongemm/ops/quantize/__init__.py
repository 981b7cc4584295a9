"""`quantize`, and the same as a step of a layer's plan."""
