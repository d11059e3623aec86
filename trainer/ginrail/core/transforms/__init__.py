"""Transforms of layers, which all stand on `pure`: they thread state and keys."""
