"""The stored login for one URL: a private directory, and the keychain entry with the key that encrypts its tokens."""

import asyncio
import json
import os
import secrets
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

lazy import keyring
lazy from keyring.errors import NoKeyringError

from doorkeep.config import directories
from doorkeep.errors import StoreError
from doorkeep.filesystem import path_exists
from doorkeep.text import compute_digest

KEYCHAIN_TIMEOUT = 20  # Seconds; long enough for the user to respond to an unlock prompt.
_KEYCHAIN_SERVICE = "doorkeep"
_FORMAT_VERSION = 1


class KeyUnavailableError(StoreError):
    """The tokens are intact, but their encryption key cannot be read now."""


class CredentialStore:
    def __init__(self, url: str) -> None:
        self.directory = directories.get_state_directory() / "logins" / compute_digest(url)[:32]
        self._record_path = self.directory / "login.json"

    def has_login(self) -> bool:
        try:
            return path_exists(self._record_path)
        except OSError as error:
            raise StoreError(f"Cannot read {self._record_path}: {error.strerror}. Check its permissions.") from None

    def get_key_name(self) -> str | None:
        """Return the name of the keychain entry, or None if the tokens are not encrypted."""
        try:
            record = json.loads(self._record_path.read_bytes())
            if record["version"] > _FORMAT_VERSION:
                raise StoreError(
                    f"{self._record_path} was written by a newer doorkeep and was not modified. Upgrade to use it."
                )
            return None if record["key"] is None else str(record["key"])
        except OSError, ValueError, KeyError, TypeError:
            raise KeyUnavailableError(f"{self._record_path} cannot be read") from None

    async def load_key(self) -> str | None:
        key_name = self.get_key_name()
        if key_name is None:
            return None
        key = await _call_keychain(lambda: keyring.get_password(_KEYCHAIN_SERVICE, key_name))
        if not key:
            raise KeyUnavailableError("the system keychain does not have the encryption key for its tokens")
        return key

    async def create_record(self, *, use_keychain: bool) -> None:
        key_name = await _create_key() if use_keychain else None
        record = {"version": _FORMAT_VERSION, "key": key_name}
        try:
            for directory in (directories.get_state_directory(), self.directory.parent, self.directory):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError), open(self._record_path, "x", opener=partial(os.open, mode=0o600)) as file:
                json.dump(record, file)
        except OSError as error:
            raise StoreError(f"Cannot write {self._record_path}: {error.strerror}.") from None

    async def delete_login(self, *, delete_key: bool) -> None:
        key_name = self.get_key_name() if delete_key else None
        if key_name:
            with suppress(KeyUnavailableError):
                await _call_keychain(lambda: keyring.delete_password(_KEYCHAIN_SERVICE, key_name))
        try:
            shutil.rmtree(self.directory)
        except OSError as error:
            raise StoreError(f"Cannot remove {self.directory}: {error.strerror}.") from None


async def _create_key() -> str | None:
    """Return the name of a new keychain entry, or None if no keychain stored it."""
    # The name is random, so that an existing key is never overwritten, even if the keychain did not report it.
    key_name = f"oauth-{secrets.token_hex(8)}"
    key = secrets.token_hex(32)

    def store_and_read_key() -> str | None:
        keyring.set_password(_KEYCHAIN_SERVICE, key_name, key)
        return keyring.get_password(_KEYCHAIN_SERVICE, key_name)

    stored_key = await _call_keychain(store_and_read_key)
    return key_name if stored_key == key else None


async def _call_keychain(operation: Callable[[], str | None]) -> str | None:
    """Return None if there is no keychain. A locked one may block forever, so `operation` runs in a daemon thread."""
    future: Future[str | None] = Future()
    future.set_running_or_notify_cancel()

    def run_operation() -> None:
        try:
            future.set_result(operation())
        except NoKeyringError:
            future.set_result(None)
        except Exception as error:  # Each backend defines different exception classes.
            message = f"the system keychain is locked or failed ({type(error).__name__})"
            future.set_exception(KeyUnavailableError(message))

    threading.Thread(target=run_operation, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), KEYCHAIN_TIMEOUT)
    except TimeoutError:
        raise KeyUnavailableError(f"the system keychain did not respond within {KEYCHAIN_TIMEOUT} s") from None
