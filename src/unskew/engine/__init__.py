"""The one round loop, what a client does on request, and the executors between them."""
