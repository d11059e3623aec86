"""Population-based training, in which a member is a chain of trials."""
