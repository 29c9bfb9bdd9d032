"""The options that say who may connect, how and for how long, which all commands that serve share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from opweave_server.cli.common import server_option
from opweave_server.transport.access import Access, Keys, Tls
from opweave_server.transport.grpc.settings import TRANSPORTS
from opweave_server.transport.timeouts import Timeouts

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SECONDS = {"type": click.FloatRange(0, 1e6, min_open=True), "metavar": "S"}


def _origins(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> list[str]:
    """Normalise origins to the form that browsers send: in lower case, with no slash and no default port."""
    origins = [item.strip().lower().removesuffix("/") for value in values for item in value.split(",")]
    for origin in origins:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise click.BadParameter(f"'{origin}' is not an origin such as https://example.com")
    return [origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in origins]


def access_options(function: Any) -> Any:
    options = [
        server_option("--tls-cert", "Serve HTTP and gRPC over TLS, with this certificate chain.", type=FILE),
        server_option("--tls-key", "The certificate's private key.", type=FILE),
        server_option("--tls-client-ca", "Only take clients with a certificate from this authority.", type=FILE),
        server_option("--api-keys", "Lines of `KEY ROLE`, the role infer or admin.", type=FILE),
        server_option(
            "--cors-origin",
            "Let pages of this origin call. Repeatable.",
            multiple=True,
            callback=_origins,
            metavar="ORIGIN",
        ),
        server_option("--idle-seconds", "Close a connection that is silent this long.", default=65, **_SECONDS),
        server_option("--max-connection-age", "Ask clients to connect anew after this long.", **_SECONDS),
        server_option(
            "--grpc-transport", "What serves the gRPC port.", type=click.Choice(TRANSPORTS), default="native"
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def take_access(flags: dict[str, Any]) -> tuple[Access, Tls | None, Timeouts]:
    """Removes the flags of `access_options`, except for --grpc-transport."""
    certificate, key, authority, keys = map(flags.pop, ("tls_cert", "tls_key", "tls_client_ca", "api_keys"))
    if (certificate or key or authority) and not (certificate and key):
        raise click.UsageError("TLS needs both --tls-cert and --tls-key")
    return (
        Access(keys and Keys(keys), flags.pop("cors_origin")),
        certificate and Tls(certificate, key, authority),
        Timeouts(flags.pop("idle_seconds"), flags.pop("max_connection_age")),
    )
