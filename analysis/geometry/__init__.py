"""The manifold on which a model represents a labelled variable, and whether the model uses it."""
