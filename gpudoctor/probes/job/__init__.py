"""A live job's stacks, collectives and output."""
