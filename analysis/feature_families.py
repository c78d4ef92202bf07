"""`python -m analysis.feature_families`."""

from .commands import run_module

if __name__ == "__main__":
    run_module("feature_families")
