"""The checkpoints that Megatron's own save writes, for reading."""
