"""Ways to look at a live machine without disturbing it."""
