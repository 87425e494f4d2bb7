"""What every layer shares: boxes, shards, values, the manifest, errors and agreement among ranks."""
