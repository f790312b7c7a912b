"""End the processes that pin GPU memory."""
