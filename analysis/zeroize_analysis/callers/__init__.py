"""What the files that call a library do with its results."""
