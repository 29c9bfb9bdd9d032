"""Who may connect, on either transport: API keys, TLS, and the origins of web pages."""

import hashlib
import hmac
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opweave import Error
from opweave_server.api.routes import Role


class Caller(NamedTuple):
    role: Role
    label: str
    """What the log calls its key."""


_STRANGER = Caller(Role.NONE, "")


class Keys:
    """The keys of --api-keys, with their roles and labels."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.reload()

    def reload(self) -> None:
        """Read the file. If it is not usable, the old keys stay. No message quotes it, since any word may be a key."""
        file, callers = self._file, dict[bytes, Caller]()
        try:
            lines = file.read_text("utf-8-sig", errors="replace").splitlines()
        except OSError as error:
            raise Error(f"cannot read {file}: {error.strerror}") from error
        for number, words in enumerate(map(str.split, lines), 1):
            if not words or words[0].startswith("#"):
                continue
            if not all(word.isascii() and word.isprintable() for word in (words[0], *words[2:])):
                raise Error(f"{file}, line {number}: a key must be printable ASCII, in a file saved as UTF-8")
            if len(words) not in (2, 3) or words[1].lower() not in ("infer", "admin"):
                raise Error(f"{file}, line {number}: it must be a key and then its role, infer or admin, and any label")
            caller = Caller(Role[words[1].upper()], words[2] if words[2:] else f"line {number}")
            digest = _digest(words[0].encode())
            callers[digest] = max(caller, callers.get(digest, _STRANGER))
        if not callers:
            raise Error(f"{file} holds no key")
        if any(_digest(caller.label.encode()) in callers for caller in callers.values()):
            raise Error(f"{file}: a label goes into the log, so it must not be a key")
        self._callers = callers

    def caller(self, authorization: bytes) -> Caller:
        """Who sent an Authorization header."""
        scheme, _, key = authorization.strip().partition(b" ")
        return self.caller_with(key if scheme.lower() == b"bearer" else b"")

    def caller_with(self, key: bytes) -> Caller:
        """Runs in constant time, so that timing gives away nothing about the keys."""
        given = _digest(key.strip())
        return max([(_STRANGER, each)[hmac.compare_digest(given, digest)] for digest, each in self._callers.items()])


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away a key's."""
    return hashlib.sha256(key).digest()


@dataclass(frozen=True)
class Access:
    """The keys that callers need, and the origins whose web pages may call."""

    keys: Keys | None = None
    """Without keys, every caller is an admin."""
    origins: Sequence[str] = ()


@dataclass(frozen=True)
class Tls:
    """The PEM files of a port. With `client_authority`, clients must show a certificate too."""

    certificate: Path
    key: Path
    client_authority: Path | None = None

    def __post_init__(self) -> None:
        """Check the files now, since grpcio would only say that it cannot bind."""
        self.server_context()

    def server_context(self) -> ssl.SSLContext:
        context, files = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), f"{self.certificate} and {self.key} are"
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(self.certificate, self.key, password="")
            files = f"{self.client_authority} is"
            if self.client_authority:
                context.load_verify_locations(self.client_authority)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            reason = str(getattr(error, "reason", None) or error.strerror).lower().replace("_", " ")
            raise Error(f"{files} not usable for TLS, which takes PEM with no password: {reason}") from error
        return context
