"""Ways out of a checkpoint, in one process: to a Hugging Face folder, or to another backend."""
