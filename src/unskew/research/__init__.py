"""Many runs at once: `compare` and `reproduce`."""
