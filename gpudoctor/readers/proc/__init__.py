"""The kernel's text, and ELF files."""
