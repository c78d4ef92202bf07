"""The default token budgets. They are apart from the analyses so that `--help` does not import torch."""

FAMILY_TOKENS, GEOMETRY_TOKENS, HEAD_TOKENS, MANIFOLD_TOKENS = 200_000, 90_000, 40_000, 80_000
TOKENS = {"feature_families": FAMILY_TOKENS, "geometry": GEOMETRY_TOKENS, "mechanisms": HEAD_TOKENS}
TOKENS |= {"manifolds": MANIFOLD_TOKENS, "sensitivity": 30_000, "discovery": 100_000}
