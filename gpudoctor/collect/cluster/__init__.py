"""Ask many nodes at once."""
