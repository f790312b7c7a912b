"""Processes and threads, through /proc."""
