"""How a block reaches the other ranks that want it: through shared memory within a host, and the network beyond."""
