"""Flower 1.42 as a carrier of packets.

Flower's own executor starts a Python process for each message, and runs whatever app the
coordinator submitted. So the SuperLink and the SuperNodes run with `--isolation process`, and this
package takes their tasks itself: data is loaded once, and no code from the network ever runs.
"""

import os
from importlib.util import find_spec

from unskew.errors import InputError

if find_spec("flwr") is None:
    raise InputError(
        "This needs Flower: in unskew's folder, pip install '.[flower]'. Or use --transport files."
    )

# Flower reads these when it is imported, and its processes inherit them.
os.environ.setdefault("FLWR_LOG_LEVEL", "WARNING")
_direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
os.environ["no_proxy"] = ",".join(filter(None, [_direct, "127.0.0.1"]))
