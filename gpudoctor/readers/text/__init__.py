"""From bytes to clean lines, each with its speaker."""
