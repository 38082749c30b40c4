"""Spreadsheets and data frames: their rows list images, or are the examples themselves."""
