"""Activation sources (a model, a cache or tensors), and the buffer that shuffles their tokens."""
