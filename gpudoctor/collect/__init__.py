"""Decide what to look at, and return evidence."""
