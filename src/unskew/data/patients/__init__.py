"""Who the patient of each example is, however the data shows it."""
