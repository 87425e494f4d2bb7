"""The default backend: each rank writes its tensors as checksummed safetensors."""
