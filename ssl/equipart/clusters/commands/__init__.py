"""`cluster`, `predict` and `export`, from their options to their results."""
