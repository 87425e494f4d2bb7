"""What every layer shares: boxes, shards, values, the manifest, errors, and what differs between versions."""
