"""The public functions. Each command is a thin wrapper over one of them."""
