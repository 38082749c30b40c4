"""The report: it renders what a folder stores, and needs neither data nor models."""
