"""A site's side of a run, and all that decides what leaves it."""
