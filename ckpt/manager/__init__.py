"""The run: when to save, its steps, what to keep, signals and tiers."""
