"""Positions in the data: of samplers, loaders and streams."""
