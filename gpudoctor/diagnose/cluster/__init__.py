"""Join what several nodes answered."""
