"""A client's half of a run: training, measuring and scoring on its own data."""
