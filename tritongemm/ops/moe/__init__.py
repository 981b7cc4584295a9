"""`moe`: a whole layer of experts, and its backward pass."""
