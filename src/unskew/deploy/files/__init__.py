"""Exchange by files: each side reads what has arrived, does what it can, and writes a message."""

from unskew.errors import UnskewError

POLL_SECONDS = 1


class Awaiting(UnskewError):
    """Nothing more can be done until a file arrives. The message says which."""
