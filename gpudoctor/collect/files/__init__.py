"""Evidence from logs and dumps."""
