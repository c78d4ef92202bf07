"""The feature-family study: definitions, activation recording, membership tests, evidence and results."""
