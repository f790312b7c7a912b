"""Small programs that really hang, and their launcher."""
