"""On-disk storage: the run directory, locked and atomic outputs, and checksummed tensor files."""
