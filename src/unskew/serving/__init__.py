"""A model as others will run it: its graph, and what is said about it."""
