"""Logs as services and notebooks export them, turned back into the lines that the job wrote."""
