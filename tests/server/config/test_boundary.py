"""The rest of the server sees a ModelSpec or a PublishedConfig, and never the protobuf message behind them."""

import re

from tests.support.server import ROOT

PACKAGE = ROOT / "server" / "opweave_server"
WAYS_TO_THE_MESSAGE = re.compile(
    r'message_class\("ModelConfig"'
    r"|pbtxt(\.| import (.*|\([^)]*))\bmessage_of\b"
    r"|\.serialized\b"
    r"|config\._message\b"
)


def test_only_config_decodes_the_config_message():
    readers = [file for file in PACKAGE.rglob("*.py") if WAYS_TO_THE_MESSAGE.search(file.read_text())]
    assert {file.relative_to(PACKAGE).parts[0] for file in readers} == {"config"}
