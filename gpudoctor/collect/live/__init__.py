"""Evidence from running jobs."""
