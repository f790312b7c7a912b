"""What we know of each framework, launcher and library: one file each, as plain data."""
