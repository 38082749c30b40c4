"""The run folder: its files, checkpoints, results, and the trained models in it."""
