"""Shows why an entry point has its grade."""
