"""Which processes are ranks, and of which job."""
