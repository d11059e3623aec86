"""What a run stores: its folder, its log, its checkpoints and its exports."""
