"""Text from a model and its weights, during training or after it."""
