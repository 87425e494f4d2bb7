"""`ckpt-inspect`. The modules that need torch are imported only by the commands that read tensor data."""
