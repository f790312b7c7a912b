"""Reach other nodes."""
