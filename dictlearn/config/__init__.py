"""Training settings: their schema, and how they are parsed from YAML, flags and dicts."""
