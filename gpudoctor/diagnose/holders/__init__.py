"""Who holds the GPUs, and which of them are orphans."""
