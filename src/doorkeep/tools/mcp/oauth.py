"""The OAuth login for one server. The SDK implements the protocol, and refreshes a token once across processes."""

import json
import re
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from mcp.client import oauth as sdk

from doorkeep.config.oauth import OAuth
from doorkeep.config.secrets import Secrets
from doorkeep.config.servers import Server
from doorkeep.errors import ServerError, StoreError
from doorkeep.text import to_single_line
from doorkeep.tools.mcp.credential_store import CredentialStore, KeyUnavailableError
from doorkeep.tools.mcp.transport import NO_PROXY_MOUNTS

type UrlOpener = Callable[[str], Awaitable[object]]

_USER_ID = "local"
_SECRET_FIELDS = ("access_token", "refresh_token", "id_token", "client_secret")
_CHALLENGE_KEY = sdk.StoreKey(kind="wanted_scopes")  # The last `insufficient_scope` challenge, for the next login.
_CHALLENGE_TTL = 7 * 24 * 3600
_LOGIN_TIMEOUT = 600
# The SDK's messages end with hints that name its Python parameters, which doorkeep's users cannot set.
_SDK_HINT = re.compile(r"\. (?:(?!\. ).)*(?:ServerSettings|\w=).*")


class NotAuthorizedError(sdk.OAuthError, ServerError):
    """The request had no effect. The SDK propagates an `OAuthError` unchanged, and keeps the transport open."""


class _MaskingStore:
    """Registers tokens as secrets. Every token passes through the store before it is used."""

    def __init__(self, store: sdk.OAuthStore, secrets: Secrets) -> None:
        self._store = store
        self._secrets = secrets

    async def get(self, key: sdk.StoreKey) -> str | None:
        value = await self._store.get(key)
        self._register_secrets(value)
        return value

    async def compare_and_set(
        self, key: sdk.StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        self._register_secrets(value)
        return await self._store.compare_and_set(key, expected, value, ttl)

    def _register_secrets(self, value: str | None) -> None:
        def register_fields(fields: dict[str, Any]) -> None:
            for name in _SECRET_FIELDS:
                if isinstance(fields.get(name), str):
                    self._secrets.add_value(fields[name])

        if value:
            json.loads(value, object_hook=register_fields)


@dataclass(frozen=True)
class _AuthState:
    key_name: str | None
    store: _MaskingStore
    auth: sdk.UserAuth


class OAuthLogin:
    def __init__(self, name: str, server: Server, secrets: Secrets) -> None:
        self._name = name
        self._url = server.url or ""
        self._config = server.oauth or OAuth()
        self._secrets = secrets
        self._state: _AuthState | None = None
        self._state_lock = anyio.Lock(fast_acquire=True)
        self.credential_store = CredentialStore(self._url)
        self.uses_client_credentials = self._config.grant == "client_credentials"

    async def get_auth(self) -> sdk.UserAuth:
        """Return the authentication for requests. It refreshes tokens, and never prompts the user."""
        state = await self._load_state()
        return state.auth

    async def log_in(self, open_url: UrlOpener, *, keychain: bool = True) -> None:
        """`open_url` receives a loopback URL that redirects to the authorization page."""
        if self.uses_client_credentials:
            async with self.translate_errors():
                auth = await self.get_auth()
                await auth.refresh()
            return
        is_first_login = not self.credential_store.has_login()
        if is_first_login:
            try:
                await self.credential_store.create_record(use_keychain=keychain)
            except KeyUnavailableError as error:
                raise StoreError(f"Cannot log in: {error}. Unlock it, or pass --no-keychain.") from None
        try:
            async with self.translate_errors():
                await self._authorize_in_browser(open_url)
        except BaseException:
            if is_first_login:
                await self._delete_incomplete_login()
            raise

    async def log_out(self) -> bool:
        """Delete the tokens. Return whether the authorization server also revoked them."""
        try:
            store = await self._open_file_store()
        except KeyUnavailableError:
            await self.credential_store.delete_login(delete_key=False)
            return False
        is_revoked = False
        with suppress(sdk.OAuthError):
            is_revoked = await self._build_auth(store, self._config.issuer).delete_tokens()
        await self.credential_store.delete_login(delete_key=True)
        return is_revoked

    @asynccontextmanager
    async def translate_errors(self) -> AsyncIterator[None]:
        """Convert each OAuth or storage error to a `NotAuthorizedError` that names the remedy."""
        try:
            yield
        except NotAuthorizedError:
            raise
        except KeyUnavailableError as error:
            hint = f"Retry with the keychain unlocked, or delete the login with {self._format_command('logout')}"
            raise self._create_error(f"its stored login is intact, but {error}. {hint}") from None
        except sdk.AuthorizationRequiredError as error:
            raise self._create_error(await self._handle_challenge(error.challenge)) from None
        except sdk.PreRegistrationRequiredError as error:
            raise self._create_error(
                f"{error.issuer} accepts only pre-registered clients. "
                "Register a client there, and set its `client_id` and `redirect_uri` under `oauth`"
            ) from None
        except (sdk.OAuthError, StoreError) as error:
            raise self._create_error(self._describe_error(error)) from None

    def create_login_required_error(self) -> NotAuthorizedError:
        return self._create_error(f"it requires a login. Run {self._format_command('login')}, or check its `headers`")

    async def _authorize_in_browser(self, open_url: UrlOpener) -> None:
        state = await self._load_state()
        auth = state.auth
        if self._config.client_id and not self._config.issuer:
            discovery = await auth.discover()
            auth = self._build_auth(state.store, discovery.authorization_server.issuer)
        challenge = None
        if stored_challenge := await state.store.get(_CHALLENGE_KEY):
            challenge = sdk.Challenge.model_validate_json(stored_challenge)
            # The challenge is used only once, since the authorization server may reject its scopes.
            await state.store.compare_and_set(_CHALLENGE_KEY, stored_challenge, None, None)
        await sdk.authorize_in_browser(auth, challenge, open_url=open_url, timeout=_LOGIN_TIMEOUT)

    async def _delete_incomplete_login(self) -> None:
        with anyio.CancelScope(shield=True), suppress(sdk.OAuthError, StoreError):
            if self._state and await self._state.auth.get_tokens():
                return  # A concurrent login has finished.
            await self.credential_store.delete_login(delete_key=True)

    async def _handle_challenge(self, challenge: sdk.Challenge | None) -> str:
        """Store a challenge for new scopes, so that the next login requests them. Return the error message."""
        if not challenge or not challenge.insufficient_scope:
            return f"its login has expired or was revoked. Run {self._format_command('login')}"
        state = await self._load_state()
        tokens = await state.auth.get_tokens()
        scopes = to_single_line(" ".join(challenge.scopes), 200)
        if tokens and set(challenge.scopes) <= set(tokens.requested_scopes):
            return f"it rejects this account, although the login requested the required scopes ({scopes or 'none'})"
        previous_challenge = await state.store.get(_CHALLENGE_KEY)
        await state.store.compare_and_set(
            _CHALLENGE_KEY, previous_challenge, challenge.model_dump_json(), _CHALLENGE_TTL
        )
        return f"it requires additional scopes ({scopes}). To grant them, run {self._format_command('login')}"

    async def _load_state(self) -> _AuthState:
        async with self._state_lock:
            # Another process may have logged out and in again, which creates a new key.
            key_name = None if self.uses_client_credentials else self.credential_store.get_key_name()
            if not self._state or self._state.key_name != key_name:
                self._state = await self._create_state(key_name)
            return self._state

    async def _create_state(self, key_name: str | None) -> _AuthState:
        if self.uses_client_credentials:
            store = _MaskingStore(sdk.InMemoryOAuthStore(), self._secrets)
        else:
            store = await self._open_file_store()
        if self._config.client_secret and not self._config.issuer:
            discovery = await self._build_auth(store, None).discover()
            issuer = discovery.authorization_server.issuer
            raise self._create_error(
                "`client_secret` is sent only to the `issuer` under `oauth`, which is not set. "
                f"If you registered the client with {issuer}, which the server advertises, set `issuer` to that URL"
            )
        auth = self._build_auth(store, self._config.issuer, use_client_credentials=self.uses_client_credentials)
        return _AuthState(key_name, store, auth)

    async def _open_file_store(self) -> _MaskingStore:
        key = await self.credential_store.load_key()
        return _MaskingStore(sdk.FileOAuthStore(self.credential_store.directory, encryption_key=key), self._secrets)

    def _build_auth(
        self, store: _MaskingStore, issuer: str | None, *, use_client_credentials: bool = False
    ) -> sdk.UserAuth:
        config = self._config
        client = None
        if config.client_id and issuer:
            client = sdk.RegisteredClient(issuer=issuer, client_id=config.client_id, client_secret=config.client_secret)
        scopes = " ".join(config.scopes).split()
        try:
            settings = sdk.ServerSettings(
                client=client,
                issuer=config.issuer,
                grant=sdk.client_credentials if use_client_credentials else None,
                scopes=scopes if scopes or use_client_credentials else None,
                redirect_uri=config.redirect_uri,
                allow_fixed_redirect_uri=bool(config.redirect_uri),
            )
            app = sdk.OAuthApp(
                "doorkeep",
                store=store,
                client_metadata_url=config.client_metadata_url,
                server_settings={self._url: settings},
                http_client_factory=lambda: httpx2.AsyncClient(mounts=NO_PROXY_MOUNTS),
            )
        except ValueError as error:
            raise self._create_error(f"its `oauth` entry is not valid: {error}") from None
        return app.auth(self._url, user_id=_USER_ID)

    def _describe_error(self, error: Exception) -> str:
        message = _SDK_HINT.sub("", str(error)).rstrip(".")
        if description := getattr(error, "description", None):
            message += f" ({to_single_line(self._secrets.mask_text(description), 200)})"
        if isinstance(error, sdk.OAuthUnavailableError):
            message += ". Try again later"
        return f"OAuth failed: {message}".rstrip(". ")

    def _format_command(self, subcommand: str) -> str:
        return f"`doorkeep servers {subcommand} {shlex.quote(self._name)}`"

    def _create_error(self, message: str) -> NotAuthorizedError:
        return NotAuthorizedError(to_single_line(self._secrets.mask_text(message)))
