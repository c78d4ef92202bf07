"""Language model access: hook points, tokenization, the token mask, and activation capture and editing."""
