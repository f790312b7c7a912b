"""Read how far a rank has come in its process groups, out of its memory, for any build of torch."""
