"""Opens the transport for a server's configuration entry."""

import os
import shutil
import stat
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import doorkeep_servers
from doorkeep.config import directories
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings, resolve_path
from doorkeep.config.startup import Startup, plan_startup
from doorkeep.errors import ServerError
from doorkeep.tools.mcp.stdio import open_stdio_transport
from doorkeep.tools.mcp.transport import McpTransport
lazy from doorkeep.tools.mcp.http import open_http_transport
lazy from doorkeep_servers.sandbox import SandboxUnavailable, confine_command

_INSTALL_HINTS = {"npx": "Install Node.js.", "uvx": "Install uv.", "docker": "Install Docker."}


def build_bundled_options(server: Server, directory: Path, settings: Settings) -> doorkeep_servers.Options:
    if server.database:
        database = resolve_path(settings.cwd, server.database)
    else:
        database = directories.get_state_directory() / "memory.db"
    return doorkeep_servers.Options(
        root=directory,
        protected=settings.protected_paths,
        read_only=server.read_only is True,
        allow_secrets=server.allow_secrets,
        network=server.network,
        allow_private=server.allow_private,
        database=database,
        mask_secrets=settings.secrets.mask_text,
    )


@asynccontextmanager
async def open_transport(
    name: str, server: Server, directory: Path, settings: Settings, *, use_sse: bool, on_stderr: Callable[[str], None]
) -> AsyncIterator[McpTransport]:
    if server.bundled:
        options = build_bundled_options(server, directory, settings)
        yield McpTransport(doorkeep_servers.build_server(server.bundled, options), is_bundled=True)
        return
    transport_context: AbstractAsyncContextManager[McpTransport]
    if server.url:
        transport_context = open_http_transport(name, server, settings.secrets, use_sse=use_sse)
    else:
        _validate_directory(directory)
        startup = plan_startup(name, server, directory, settings)
        argv, env = _build_command(server, startup, settings)
        transport_context = open_stdio_transport(argv, env, startup.directory, on_stderr)
    async with transport_context as transport:
        yield transport


def _validate_directory(directory: Path) -> None:
    try:
        if not stat.S_ISDIR(os.stat(directory).st_mode):
            raise ServerError(f"its working directory {directory} is not a directory")
    except FileNotFoundError:
        raise ServerError(f"its working directory {directory} does not exist") from None
    except OSError as error:
        raise ServerError(f"its working directory {directory} cannot be read: {error.strerror}") from None


def _build_command(server: Server, startup: Startup, settings: Settings) -> tuple[list[str], dict[str, str]]:
    program, *arguments = startup.argv
    env = startup.env
    if "/" in program:
        program = str(resolve_path(startup.directory, program))
    if not shutil.which(program, path=env.get("PATH")):
        if " " in program:
            hint = "Put its arguments under `args`."
        else:
            hint = _INSTALL_HINTS.get(program, "Check the name and PATH.")
        raise ServerError(f"the command '{program}' was not found, or is not executable. {hint}")
    if not server.sandbox:
        return [program, *arguments], env

    try:
        return confine_command(
            [program, *arguments],
            cwd=startup.directory,
            env=env,
            read=[resolve_path(settings.cwd, path) for path in server.sandbox.read],
            write=[resolve_path(settings.cwd, path) for path in server.sandbox.write],
            network=server.sandbox.network,
            protected=settings.protected_paths,
        )
    except SandboxUnavailable as error:
        raise ServerError(f"it must run in a sandbox. {error}") from None
