"""ckpt measured beside its peers and the hardware's limit. Run `python -m benchmarks --help`."""
