"""The coordinator's side of a run. It sees no data."""
