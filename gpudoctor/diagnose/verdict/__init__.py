"""From evidence to a report."""
