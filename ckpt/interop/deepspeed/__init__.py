"""DeepSpeed's engines, stored by parameter name. Their own folders are read by `ckpt.strategies.trainers.zero`."""
