"""From an image file or its samples to the pixels that a model sees."""
