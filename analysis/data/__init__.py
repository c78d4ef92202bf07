"""Text, its labels, and the activations stored for them."""
