"""The driver and its GPUs."""
