"""nginx in front of Flower, whose operator API shares the sites' port."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from unskew.deploy.processes import Process, supervised
from unskew.deploy.study.address import Address
from unskew.deploy.study.folders import Deployment
from unskew.errors import InputError

SITE_ROUTES = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)

# Paths are relative to the runtime folder, so that no folder's name is read as a setting.
# Nothing is buffered on disk, where workers that gave up root could not write.
_SETTINGS = """\
daemon off;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    upstream superlink {{
        server {superlink};
        keepalive 16;
        keepalive_timeout 2s;  # less than Flower's
    }}
    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.3;
        ssl_certificate ../{served}.crt;
        ssl_certificate_key ../{served}.key;
        client_max_body_size 16m;  # Flower sends pieces of 5 MB
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_request_buffering off;
        proxy_max_temp_file_size 0;
        proxy_ssl_verify on;
        proxy_ssl_trusted_certificate ../ca.crt;
        proxy_ssl_name localhost;
        location / {{ return 403; }}
{routes}
    }}
}}
"""
_ROUTE = "        location = /v1/fleet/{0} {{ proxy_pass https://superlink/v1/fleet/{0}; }}"


def find_nginx() -> str:
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
    if (nginx := shutil.which("nginx", path=path)) is None:
        raise InputError("The coordinator needs nginx. On Debian or Ubuntu: apt install nginx.")
    return nginx


def check_free(listen: Address) -> None:
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        socket.create_server((listen.host, listen.port), family=family).close()
    except OSError as error:
        raise InputError(f"Cannot listen on {listen}: {error}. Use another --listen.") from None


@contextmanager
def proxy(deployment: Deployment, listen: Address, superlink: Address) -> Iterator[Process]:
    routes = "\n".join(map(_ROUTE.format, SITE_ROUTES))
    runtime = deployment.runtime
    served = "public" if deployment.public_certificate.exists() else "server"
    text = _SETTINGS.format(listen=listen, superlink=superlink, routes=routes, served=served)
    (runtime / "nginx.conf").write_text(text)
    # No `-e stderr`, which came with 1.19.5. If nginx may not open the system's log before it has
    # read these settings, it says so and goes on.
    command = [find_nginx(), "-p", "./", "-c", "nginx.conf"]
    with supervised("nginx", command, runtime / "nginx.log", cwd=runtime) as process:
        yield process
