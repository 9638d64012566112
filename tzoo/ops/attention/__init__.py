"""Ways to compute softmax attention under any mask. All give the same result."""
