"""A run's stages, what a client does in each, and the simulation that carries their messages."""
