"""Runs PostgreSQL and Temporal's development server on loopback, and workers as subprocesses."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from signal import SIGINT

lazy import psycopg

from support.project import COMMAND, wait_until

PASSWORD = "a p@ssword/for:tests"
# PostgreSQL refuses to run as root.
_USER_OPTIONS = {"user": "nobody"} if hasattr(os, "geteuid") and os.geteuid() == 0 else {}


def _find_program(name):
    debian_directories = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    program_path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian_directories, "/usr/sbin"]))
    assert program_path, f"`{name}` is not on PATH; see docs/cluster.md"
    return program_path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Services(ExitStack):
    """PostgreSQL starts on entry. Temporal starts on the first access to `temporal_address`."""

    def __enter__(self):
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="doorkeep-cluster-")))
        self._port = find_free_port()
        self._temporal_address = None
        (self._directory / "password").write_text(PASSWORD)
        if _USER_OPTIONS:
            shutil.chown(self._directory, **_USER_OPTIONS)
        self._run_postgres_program(
            "initdb", "-U", "doorkeep", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync"
        )
        self.control_postgres("start")
        self.callback(self.control_postgres, "stop")
        return self

    def _run_postgres_program(self, program, *arguments):
        argv = [_find_program(program), "-D", "data", *arguments]
        process = subprocess.run(argv, cwd=self._directory, capture_output=True, text=True, **_USER_OPTIONS)
        assert process.returncode == 0, process.stderr

    def control_postgres(self, action):
        self._run_postgres_program(
            "pg_ctl", action, "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        )

    def get_database_url(self, database="postgres"):
        return f"postgresql://doorkeep@127.0.0.1:{self._port}/{database}"

    def execute_sql(self, statement, address=None):
        with psycopg.connect(address or self.get_database_url(), password=PASSWORD, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self):
        name = f"test_{secrets.token_hex(4)}"
        self.execute_sql(f"CREATE DATABASE {name}")
        return {"database": self.get_database_url(name), "password": PASSWORD}

    def create_cluster_config(self, **settings):
        """Return a `cluster:` section with a new database and a unique task queue."""
        return {
            **self.create_database(),
            "temporal": self.temporal_address,
            "task_queue": secrets.token_hex(4),
            **settings,
        }

    @contextmanager
    def run_pgbouncer(self, address):
        """Yield the URL of the database behind PgBouncer, in transaction mode with one server connection."""
        port = find_free_port()
        database = address.rpartition("/")[2]
        (self._directory / "users.txt").write_text(f'"doorkeep" "{PASSWORD}"\n')
        (self._directory / "pgbouncer.ini").write_text(
            f"[databases]\n{database} = host=127.0.0.1 port={self._port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users.txt\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        with subprocess.Popen(
            [_find_program("pgbouncer"), "-q", "pgbouncer.ini"], cwd=self._directory, **_USER_OPTIONS
        ) as server:
            try:
                wait_until(lambda: _is_listening(port))
                yield f"postgresql://doorkeep@127.0.0.1:{port}/{database}"
            finally:
                server.kill()

    @property
    def temporal_address(self):
        if not self._temporal_address:
            port = find_free_port()
            program = _find_program("temporal")
            argv = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
            discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            server = self.enter_context(subprocess.Popen(argv, **discard_output))
            self.callback(server.kill)
            self._temporal_address = f"127.0.0.1:{port}"
            health_check_argv = [program, "workflow", "list", "--address", self._temporal_address]
            wait_until(lambda: subprocess.run(health_check_argv, **discard_output).returncode == 0, 90)
        return self._temporal_address


class Worker(subprocess.Popen):
    def __init__(self, project):
        self._log_path = project.directory / f"worker-{secrets.token_hex(4)}.log"
        with self._log_path.open("w") as log_file:
            argv = [*COMMAND, "worker", "--config", project.config_path]
            super().__init__(argv, cwd=project.cwd, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file)

    @property
    def log_text(self):
        return self._log_path.read_text()

    @property
    def is_ready(self):
        return "Taking runs" in self.log_text

    def wait_until_ready(self):
        wait_until(lambda: self.is_ready or self.poll() is not None, 90)
        assert self.poll() is None, self.log_text
        return self

    def stop(self):
        self.send_signal(SIGINT)
        return self.wait(90)


@contextmanager
def manage_workers(project):
    """Yield a function that starts a worker. All started workers are killed on exit."""
    workers = []

    def start_worker():
        workers.append(Worker(project))
        return workers[-1]

    try:
        yield start_worker
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
