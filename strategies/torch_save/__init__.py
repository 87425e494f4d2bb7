"""The files of `torch.save`, read through an allow-list and without loading them whole."""
