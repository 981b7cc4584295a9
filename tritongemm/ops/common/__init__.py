"""What the operations share: the driver, the plan cache, the checks and autograd."""
