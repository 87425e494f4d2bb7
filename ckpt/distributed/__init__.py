"""The ranks of a job: how they agree, how they send tensors, and what goes on in the background."""
