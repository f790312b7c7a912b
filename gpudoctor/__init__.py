"""Find out why a GPU training job hung or died, and who still holds the GPUs."""
