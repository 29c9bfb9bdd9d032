"""Who may connect, on either transport: API keys, TLS, and the origins of web pages."""

import hashlib
import hmac
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opweave import Error
from opweave_server.api.routes import Role


class Keys:
    """The keys of --api-keys and their roles."""

    def __init__(self, file: Path) -> None:
        """No message quotes the file, since any word in it may be a key."""
        try:
            lines = file.read_text("utf-8-sig", errors="replace").splitlines()
        except OSError as error:
            raise Error(f"cannot read {file}: {error.strerror}") from error
        self._digests: list[tuple[bytes, Role]] = []
        for number, words in enumerate(map(str.split, lines), 1):
            if not words or words[0].startswith("#"):
                continue
            if not (words[0].isascii() and words[0].isprintable()):
                raise Error(f"{file}, line {number}: a key must be printable ASCII, in a file saved as UTF-8")
            if len(words) != 2 or words[1].lower() not in ("infer", "admin"):
                raise Error(f"{file}, line {number}: it must be a key and then its role, infer or admin")
            self._digests.append((_digest(words[0].encode()), Role[words[1].upper()]))
        if not self._digests:
            raise Error(f"{file} holds no key")

    def role_of(self, authorization: bytes) -> Role:
        """The role of an Authorization header."""
        scheme, _, key = authorization.strip().partition(b" ")
        return self.role_of_key(key if scheme.lower() == b"bearer" else b"")

    def role_of_key(self, key: bytes) -> Role:
        """Runs in constant time, so that timing gives away nothing about the keys."""
        given = _digest(key.strip())
        return Role(max([role * hmac.compare_digest(given, digest) for digest, role in self._digests]))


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
