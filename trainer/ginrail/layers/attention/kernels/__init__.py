"""The back ends of exact attention, a file each, and the choice among them."""
