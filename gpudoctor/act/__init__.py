"""Reaping and supervising. Yields events and prints nothing."""
