"""From text and shards to batches of token ids."""
