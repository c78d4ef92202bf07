"""Statistics on arrays: intervals, regression, significance and probes."""
