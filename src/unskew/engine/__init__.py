"""A run's stages, what a site does in each, and the simulation that carries their messages."""
