"""`python -m analysis.mechanisms`."""

from .commands import run_module

if __name__ == "__main__":
    run_module("mechanisms")
