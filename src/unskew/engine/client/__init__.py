"""A site's half of a run: training, measuring and scoring on its own data."""
