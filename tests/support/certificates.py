import shutil
import subprocess

from tests.support.server import unavailable


def self_signed(stem):
    """The paths of a new certificate for 127.0.0.1, and of its key."""
    if not shutil.which("openssl"):
        unavailable("openssl is not installed")
    certificate, key = f"{stem}.crt", f"{stem}.key"
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subject = ["-subj", f"/CN={stem.name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", *kind, "-keyout", key, "-out", certificate, *subject]
    subprocess.run(make, check=True, capture_output=True)
    return certificate, key
