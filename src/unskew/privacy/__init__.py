"""The mathematics of differential privacy and of secure sums. docs/privacy.md explains both."""
