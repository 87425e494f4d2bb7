"""PyTorch Distributed Checkpoint (DCP): written as the backend torch_dist, and read."""
