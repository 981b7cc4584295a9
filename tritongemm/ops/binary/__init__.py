"""`binary_scores` and `binary_topk`: exact search over rows of bits."""
