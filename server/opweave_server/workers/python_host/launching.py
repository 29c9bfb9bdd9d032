"""What the fork server runs for a Python model."""

import os
import sys

# -P keeps the working directory off sys.path. -B writes no bytecode into the model's folder, which is watched for
# changes, and where cached bytecode could outlive a quick edit.
_COMMAND = [sys.executable, "-u", "-P", "-B", "-m", "opweave_server.workers.python_host"]


def serve(connection: int, shared_memory: int) -> None:
    """Become a new interpreter, so that the model's code finds none of the server's modules, settings or keys."""
    os.execv(sys.executable, [*_COMMAND, str(connection), str(shared_memory)])
