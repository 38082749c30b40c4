"""All that we change inside Flower. Each must be checked again when its version changes."""

import hmac
import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from unskew.deploy.flower.login import HEADER, SECRET_FILE, password
from unskew.deploy.flower.polling import SHORTEST, Polling

_HAVE_LOGINS = ("/v1/fleet/", "/v1/runtime/")
"""Sites sign in with their keys, and tasks with tokens."""
IDLE_SECONDS = 3


def require_login() -> None:
    """Call this in the SuperLink's process, before it starts."""
    from flwr.superlink import main
    from starlette.responses import Response

    wanted = password(Path(os.environ[SECRET_FILE]).read_bytes()).encode()
    create_app = main.create_app

    def guarded(*arguments: Any) -> Any:
        app = create_app(*arguments)

        async def guard(scope: Any, receive: Any, send: Any) -> None:
            is_open = scope["type"] == "lifespan" or scope["path"].startswith(_HAVE_LOGINS)
            given = dict(scope.get("headers", ())).get(HEADER.encode(), b"")
            answer = app if is_open or hmac.compare_digest(given, wanted) else Response(None, 401)
            await answer(scope, receive, send)

        return guard

    main.create_app = guarded  # type: ignore[assignment]


def quicken_retries() -> None:
    """Flower announces a message before its pieces are there, and then waits 1 s to ask again."""
    from flwr.supercore.inflatable import inflatable_utils as pieces

    for pull in (pieces.pull_objects, pieces.pull_and_inflate_object_from_tree):
        cast(dict[str, float], pull.__kwdefaults__)["initial_backoff"] = SHORTEST


def quicken() -> None:
    """Call this in a SuperNode's process, before it starts.

    Its loop sleeps 3 s whenever no message is there, and 0.5 s while a reply is being made. Flower
    has no setting for either.
    """
    from flwr.supernode import start_client_internal

    quicken_retries()
    polling = Polling()

    def sleep(seconds: float) -> None:
        if seconds < IDLE_SECONDS:
            polling.restart()
        polling.wait(seconds)

    vars(start_client_internal)["time"] = SimpleNamespace(**vars(time) | {"sleep": sleep})


def give_up_on_a_dead_link(grid: Any) -> None:
    """By default Flower waits for a dead SuperLink for ever."""
    grid._retry_invoker.max_tries = 3
