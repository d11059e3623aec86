"""Sweeps: Optuna chooses the settings and stops poor trials, and each trial is a `train`."""
