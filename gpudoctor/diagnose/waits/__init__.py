"""Who waits for whom, and what moved."""
