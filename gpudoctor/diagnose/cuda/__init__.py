"""Which CUDA toolkit fits."""
