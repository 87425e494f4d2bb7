"""transformers: the config that is stored with a model, and the export of a folder that it loads."""
