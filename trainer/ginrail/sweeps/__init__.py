"""Sweeps: Optuna chooses the settings and stops poor trials, and workers train them."""
