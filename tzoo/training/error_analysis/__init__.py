"""What a model gets wrong: each example's prediction, scores by class, and a page of errors."""
