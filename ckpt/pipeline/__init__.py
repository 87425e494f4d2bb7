"""A save and a load from end to end, on all ranks: what the public functions and the manager share."""
