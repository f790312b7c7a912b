"""Text or bytes in, model out. Every input is untrusted."""
