"""Feature activations, interventions and per-feature records of a dictionary on its model."""
