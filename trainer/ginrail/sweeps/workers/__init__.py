"""Where trials train: on this machine, on a pod, or under Slurm."""
