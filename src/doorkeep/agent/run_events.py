"""Delivers one run's events to its listeners."""

from doorkeep.config.secrets import Secrets
from doorkeep.events import Event, Listener, Notice


class RunEvents:
    def __init__(self, listener: Listener | None, secrets: Secrets) -> None:
        self._listeners = [listener] if listener else []
        self._secrets = secrets
        self._sent_notices: set[str] = set()

    def add_observer(self, observer: Listener) -> None:
        """An observer, such as the log, gets each event before the caller's listener does."""
        self._listeners.insert(0, observer)

    def emit_event(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def emit_notice(self, text: str) -> None:
        self.emit_event(Notice(self._secrets.mask_text(text)))

    def notify_once(self, text: str) -> None:
        if text not in self._sent_notices:
            self._sent_notices.add(text)
            self.emit_notice(text)
