"""One reader for each format of quantized checkpoint."""
