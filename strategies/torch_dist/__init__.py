"""PyTorch Distributed Checkpoint (DCP), which Megatron calls torch_dist: written as a backend, and read."""
