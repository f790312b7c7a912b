"""Which failure in a log came first, and whose it is."""
