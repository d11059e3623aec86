"""What a sweep tries: its file, its search space, and the bindings derived from that."""
