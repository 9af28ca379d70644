"""The image and its unwind tables."""
