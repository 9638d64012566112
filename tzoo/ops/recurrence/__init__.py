"""Linear recurrences whose state is a matrix for each head."""
