"""From what a user gave, such as folders, a manifest or arrays, to each site's raw examples."""
