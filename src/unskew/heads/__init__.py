"""The two branches in closed form: discriminant analysis with random effects for sites."""
