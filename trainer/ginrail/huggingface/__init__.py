"""Models as transformers stores them, in and out."""
