"""Dictionary evaluation: reconstruction error, sparsity and spliced model loss."""
