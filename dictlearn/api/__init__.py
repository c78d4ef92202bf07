"""`Features`, the Python interface to one dictionary and its model. Each base class adds one group of methods."""
