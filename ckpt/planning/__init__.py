"""Pure planners, which turn descriptions of tensors into frozen plans. They see no tensor, rank or file."""
