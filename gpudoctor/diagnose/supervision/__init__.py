"""When to end a job, and whether to restart it."""
