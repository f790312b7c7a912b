"""Evidence, findings and reports, as plain data."""
