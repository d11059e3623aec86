"""Before the first step: checking the model and the data, and finding the state to start from."""
