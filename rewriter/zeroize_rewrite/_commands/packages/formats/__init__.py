"""Each kind of container: unpacking it for the analysis, and writing it again with some members replaced."""
