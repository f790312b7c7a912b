"""Stack dumps."""
