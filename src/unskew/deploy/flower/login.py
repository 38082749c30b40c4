"""A login on Flower's operator API, which has none, so that the machine's other users stay out."""

import hmac
from typing import Any

HEADER = "x-unskew-operator"
SECRET_FILE = "UNSKEW_SECRET_FILE"
"""The environment variable that tells the SuperLink's process where the secret lies."""


def password(secret: bytes) -> str:
    return hmac.new(secret, b"operator", "sha256").hexdigest()


class SigningIn:
    """For the coordinator's own client."""

    def __init__(self, secret: bytes) -> None:
        self.password = password(secret)

    def intercept(self, context: Any, call_next: Any) -> Any:
        context.request.headers[HEADER] = self.password
        return call_next(context)
