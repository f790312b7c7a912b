"""Reports and events to terminal, JSON and HTML."""
