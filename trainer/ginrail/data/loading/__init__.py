"""From examples to batches: their order, each host's shard, padding and prefetching."""
