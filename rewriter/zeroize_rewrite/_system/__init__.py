"""The machine: the loader's search, processes, and files that are written whole or not at all."""
