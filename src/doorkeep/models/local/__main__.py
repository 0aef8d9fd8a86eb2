"""The child side of `run_child_job`. It calls `run_job` in the module named by the first argument."""

import json
import os
import sys
from importlib import import_module

from doorkeep.errors import DoorkeepError, UsageError


def main() -> None:
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Redirect the libraries' stdout to the log, before they are imported.
    sys.tracebacklimit = 0  # Stack frames would displace llama.cpp's messages from the end of the log.

    def send_message(kind: str, value: object) -> None:
        print(json.dumps([kind, value]), file=pipe, flush=True)

    module = import_module(f"{__package__}.{sys.argv[1]}")
    try:
        job = json.loads(sys.stdin.readline())
        result = module.run_job(job, lambda text: send_message("notice", text))
        send_message("result", result)
    except UsageError as error:
        send_message("usage_error", str(error))
    except DoorkeepError as error:
        send_message("model_error", str(error))
    sys.stdin.read()  # Block until the host closes stdin.
    os._exit(0)  # Exit without joining llama.cpp's threads.


if __name__ == "__main__":
    main()
