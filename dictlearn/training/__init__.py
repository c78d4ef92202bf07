"""The training step, the training loop, and the output of a run."""
