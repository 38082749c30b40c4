"""A study's folders, settings and keys, which the coordinator makes and the sites get."""
