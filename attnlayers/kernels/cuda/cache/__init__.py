"""A step's way into a KVCache."""
