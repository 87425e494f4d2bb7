"""megatron-core's objects as shards. Nothing here imports it until one of its objects has turned up."""
