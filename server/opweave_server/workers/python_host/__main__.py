"""The entry point of a model's process. Its one argument is the descriptor of its socket to the server."""

import os
import sys
import threading
import time

from opweave_server.workers.python_host.host import Host
from opweave_server.workers.python_host.link import link
from opweave_server.workers.python_host.logger import configure_log

# How long a model that is busy gets to finish once the server has gone.
_ORPHAN_SECONDS = 10


def _listen_then_exit(host: Host) -> None:
    host.listen()
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def main() -> None:
    setup = link.connect(int(sys.argv[1]))
    configure_log(setup["config"]["name"], setup["log_level"])
    host = Host()
    threading.Thread(target=_listen_then_exit, args=[host], daemon=True).start()
    host.run(setup)


main()
