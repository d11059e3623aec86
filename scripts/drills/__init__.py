"""The parts of scripts/drill.py. Each has `run`, which yields findings or fails an assertion."""
