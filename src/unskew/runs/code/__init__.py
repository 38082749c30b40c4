"""Whether two pieces of loaded code are the same, so that work may be reused."""
