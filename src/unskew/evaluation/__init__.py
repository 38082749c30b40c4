"""From a model's outputs to what a site acts on. All of it is fitted without test data."""
