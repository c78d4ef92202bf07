"""Line breaking: the built-in tasks and families, and the experiments of Gurnee et al. (2025)."""
