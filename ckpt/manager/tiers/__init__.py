"""Where a step goes first, and where else it is."""
