"""From what a user gave, such as folders, a manifest or arrays, to each client's raw examples."""
