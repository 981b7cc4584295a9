"""Values of fewer than 8 bits: unpacking them, multiplying bit planes, and dequantizing."""
