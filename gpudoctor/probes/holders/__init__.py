"""Find who has a device open."""
