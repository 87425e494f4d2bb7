"""PEFT's adapters: their names in a model and in a folder, their export, and their merging into a base."""
