"""Regression models, Table 1 and survival curves, which equal those of the pooled rows."""
