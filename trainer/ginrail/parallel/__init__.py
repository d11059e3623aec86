"""Hosts and devices: joining them, and laying a step out over them."""
