"""Feature activations by document: their export to Parquet, search and comparison."""
