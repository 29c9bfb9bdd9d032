"""The forms of base64, against the standard library's encoders."""

import base64

import pytest

from opweave_server.protocol.base64_text import decode_base64
from opweave_server.protocol.errors import BadRequest

FORMS = {
    "plain": base64.b64encode,
    "wrapped": base64.encodebytes,
    "wrapped with CRLF": lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
    "unpadded": lambda data: base64.b64encode(data).rstrip(b"="),
    "URL-safe": base64.urlsafe_b64encode,
    "data URI": lambda data: b"data:image/png;charset=utf-8;base64," + base64.b64encode(data),
    "all at once": lambda data: b" DATA:;BASE64,\n" + base64.urlsafe_b64encode(data).rstrip(b"=") + b"\n",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [0, 1, 2, 3, 254, 256])
def test_each_form(form, size):
    data = bytes(range(255, 255 - size, -1))
    text = FORMS[form](data)
    assert decode_base64(text, "it") == decode_base64(text.decode(), "it") == data


@pytest.mark.parametrize("text", ["!", "abcde", "YQ==YQ==", "é", "\ud800", "data:text/plain,hi", 5, None])
def test_what_is_not_base64_is_named(text):
    with pytest.raises(BadRequest, match=r"^the picture is .*base64"):
        decode_base64(text, "the picture")
