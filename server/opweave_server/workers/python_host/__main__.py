"""The entry point of a model's process. Its arguments are the two descriptors of its channel to the server."""

import sys
import threading

from opweave_server.workers.channel import Channel
from opweave_server.workers.python_host.host import Host, run_or_die
from opweave_server.workers.python_host.link import link
from opweave_server.workers.python_host.logger import configure_log


def main() -> None:
    (setup,) = link.connect(Channel.of_child(int(sys.argv[1]), int(sys.argv[2])))
    configure_log(setup["config"]["name"], setup["log_level"])
    host = Host()
    threading.Thread(target=run_or_die, args=[host.listen], daemon=True).start()
    run_or_die(lambda: host.run(setup))


main()
