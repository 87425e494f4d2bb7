"""transformers and PEFT: their folders as weights for their models, and the export of folders that they load."""
