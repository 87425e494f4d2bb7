"""The training loop's side: when to save, what to keep, preemption and the position in the data."""
