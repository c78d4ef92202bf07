"""The `Dictionary` module, with its specification, activation functions, loading and serialization."""
