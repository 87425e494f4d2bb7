"""The default backend: one checksummed safetensors file of tensors for each rank."""
