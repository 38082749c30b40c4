"""The server's half of a run: the round loop and what it selects. It never sees data."""
