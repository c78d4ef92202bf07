"""What a fine-tune changed: the features of a diff crosscoder that differ between its two models."""
