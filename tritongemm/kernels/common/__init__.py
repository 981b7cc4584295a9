"""Host code that turns a problem into kernel arguments."""
