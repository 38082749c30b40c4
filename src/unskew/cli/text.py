"""Users' text on a terminal."""

import re

# Control characters, and the marks that reverse or break a line.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """What a terminal would obey is shown as its escape, such as \\x1b."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
