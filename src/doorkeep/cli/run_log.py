"""Writes the records of the `doorkeep.run` logger to the file that --log names."""

import json
import logging
import sys
from datetime import UTC, datetime

from doorkeep.cli.ui.output import print_warning
from doorkeep.errors import UsageError


class _JsonLinesHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        print_warning(f"Logging to {self.baseFilename} has stopped: {sys.exception()}.")
        self.setLevel(logging.CRITICAL)

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": timestamp, **vars(record)["doorkeep"]})


def open_run_log(path: str) -> None:
    try:
        handler = _JsonLinesHandler(path)
    except OSError as error:
        raise UsageError(f"Cannot write the log {path}: {error.strerror}.") from None
    logger = logging.getLogger("doorkeep.run")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
