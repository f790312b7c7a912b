"""A node's GPUs, their holders and its health."""
