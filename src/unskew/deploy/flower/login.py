"""A login on Flower's operator API, which has none, so that the machine's other users stay out."""

import hmac
import os
from pathlib import Path
from typing import Any

HEADER = "x-unskew-operator"
SECRET_FILE = "UNSKEW_SECRET_FILE"
"""The environment variable that tells the SuperLink's process where the secret lies."""
_HAVE_LOGINS = ("/v1/fleet/", "/v1/runtime/")
"""Sites sign in with their keys, and tasks with tokens."""


def password(secret: bytes) -> str:
    return hmac.new(secret, b"operator", "sha256").hexdigest()


class SigningIn:
    """For the coordinator's own client."""

    def __init__(self, secret: bytes) -> None:
        self.password = password(secret)

    def intercept(self, context: Any, call_next: Any) -> Any:
        context.request.headers[HEADER] = self.password
        return call_next(context)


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
