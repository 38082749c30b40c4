"""From a report's numbers to the topics of each section."""
