"""`dictlearn graph`: export an attribution graph as JSON and as an HTML page."""
