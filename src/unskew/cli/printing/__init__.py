"""Results on stdout. These modules are slow to import, so a command does that when it runs."""
