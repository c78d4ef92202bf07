"""The attention heads behind a behaviour."""
