"""From a log's lines to its events."""
