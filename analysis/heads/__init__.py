"""Analysis of the attention heads that construct and rotate the manifolds."""
