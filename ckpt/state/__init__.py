"""From live objects to shards and plain values, and back."""
