"""Runs across real sites. Only `flower` knows the network; the rest deals in packets of bytes."""
