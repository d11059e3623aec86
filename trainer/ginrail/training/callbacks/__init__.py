"""What happens between steps: logging, evaluation, checkpoints, profiling and stopping."""
