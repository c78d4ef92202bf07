"""Groups of features that represent a curve or a sphere, found without labels."""
