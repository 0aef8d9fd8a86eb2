"""The parent process of bubblewrap. It adds Landlock scoping, SIGTERM forwarding and scratch cleanup.

`bubblewrap.py` runs this source with `python -I -S -c`, once per command, so it imports only fast standard modules.
Arguments: SECCOMP_HEX SCOPE_SOCKETS SCRATCH_DIRECTORY [MOUNT_POINT...] -- BWRAP [ARGUMENT...]
A MOUNT_POINT is a path in SCRATCH_DIRECTORY, prefixed with its type: `d` (directory), `-` (file) or `l` (symlink).
"""

import ctypes
import os
import signal
import stat
import sys
import time
lazy import fcntl  # Unavailable on Windows.

TERMINATION_TIMEOUT = 0.8  # Less than `processes.GRACE_SECONDS`, after which this process gets SIGKILL.
LANDLOCK_SCOPE_ABI = 6  # Linux 6.12

# These system call numbers are the same on all supported architectures.
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_RESTRICT_SELF = 446

_LANDLOCK_CREATE_RULESET_VERSION = 1
_LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38


def call_libc(function: str, *arguments: int) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}({arguments[0]}): {os.strerror(ctypes.get_errno())}")
    return result


def get_landlock_abi() -> int:
    try:
        return call_libc("syscall", _LANDLOCK_CREATE_RULESET, 0, 0, _LANDLOCK_CREATE_RULESET_VERSION)
    except OSError:
        return 0


def scope_abstract_sockets() -> None:
    """Abstract Unix sockets belong to the network namespace, so no mount hides them."""
    attributes = (ctypes.c_uint64 * 3)(0, 0, _LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET)
    ruleset = call_libc("syscall", _LANDLOCK_CREATE_RULESET, ctypes.addressof(attributes), ctypes.sizeof(attributes), 0)
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call_libc("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)


def create_private_directory(path: str) -> None:
    if not os.path.isdir(path):
        create_private_directory(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def lock_scratch_directory(path: str) -> int:
    """Take a shared lock, which stops other supervisors from removing the mount points."""
    while True:
        create_private_directory(path)
        try:
            descriptor = os.open(path, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        except FileNotFoundError:  # Another supervisor removed the empty directory.
            continue


def prepare_mount_point(file_type: str, path: str) -> None:
    """bubblewrap would follow a symlink that an earlier command left at `path`, so a conflicting entry is renamed."""
    if os.path.islink(path) and file_type == "l":
        os.unlink(path)
    elif os.path.lexists(path) and stat.filemode(os.lstat(path).st_mode)[0] != file_type:
        os.rename(path, f"{path}.displaced-{os.urandom(4).hex()}")
    if file_type == "d":
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o700)


def remove_mount_points(scratch_directory: str, lock: int, mount_points: list[str]) -> None:
    """Remove the empty `mount_points`, unless another sandbox is using `scratch_directory`."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    for entry in [*reversed(mount_points), f"d{scratch_directory}", f"d{os.path.dirname(scratch_directory)}"]:
        file_type, path = entry[0], entry[1:]
        try:
            if file_type == "d":
                os.rmdir(path)
            elif os.path.islink(path) or not os.path.getsize(path):
                os.unlink(path)
        except OSError:  # The path is not empty, or was never created.
            continue


def wait_for_exit(pid: int, timeout: float) -> None:
    """`pid` is not a child of this process, and it may remain a zombie."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                if file.read().rpartition(b")")[2].split()[0] == b"Z":
                    return
        except OSError:
            return
        time.sleep(0.001)


def terminate_sandbox(bwrap_pid: int, init_pid: int) -> None:
    # bubblewrap kills the sandbox once the first process exits. It is stopped so that the others can clean up too.
    os.kill(bwrap_pid, signal.SIGSTOP)
    try:
        os.killpg(init_pid, signal.SIGTERM)
        wait_for_exit(init_pid, TERMINATION_TIMEOUT)
        os.kill(init_pid, signal.SIGKILL)
    except ProcessLookupError:  # The command has not started, or has exited.
        os.killpg(bwrap_pid, signal.SIGKILL)
    os.kill(bwrap_pid, signal.SIGKILL)


def read_init_pid(descriptor: int) -> int:
    """Return `child-pid` from bubblewrap's JSON, or 0 if bubblewrap failed early. `json` is too slow to import."""
    with open(descriptor, "rb") as file:
        remainder = file.read().partition(b'"child-pid":')[2]
    digits = remainder.partition(b",")[0].strip(b" \n}")
    return int(digits or 0)


def run_bwrap(argv: list[str], seccomp_filter: bytes) -> int:
    signals = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    filter_reader, filter_writer = os.pipe()
    info_reader, info_writer = os.pipe()
    os.write(filter_writer, seccomp_filter)
    os.close(filter_writer)
    os.set_inheritable(filter_reader, True)
    os.set_inheritable(info_writer, True)
    argv = [argv[0], "--seccomp", str(filter_reader), "--info-fd", str(info_writer), *argv[1:]]
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    bwrap_pid = os.posix_spawn(argv[0], argv, os.environ, setpgroup=0, setsigmask=(), setsigdef=ignored_by_python)
    os.close(info_writer)
    init_pid = read_init_pid(info_reader)
    while init_pid and not os.waitid(os.P_PID, bwrap_pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if signal.sigwait(signals) != signal.SIGCHLD:
            terminate_sandbox(bwrap_pid, init_pid)
            break
    exit_code = os.waitstatus_to_exitcode(os.waitpid(bwrap_pid, 0)[1])
    wait_for_exit(init_pid, TERMINATION_TIMEOUT)
    return exit_code if exit_code >= 0 else 128 - exit_code


def main(arguments: list[str]) -> int:
    separator_index = arguments.index("--")
    seccomp_hex, scope_sockets, scratch_directory, *mount_points = arguments[:separator_index]
    call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    if scope_sockets:
        scope_abstract_sockets()
    lock = lock_scratch_directory(scratch_directory) if scratch_directory else None
    try:
        for entry in mount_points:
            prepare_mount_point(entry[0], entry[1:])
        return run_bwrap(arguments[separator_index + 1 :], bytes.fromhex(seccomp_hex))
    finally:
        if lock is not None:
            remove_mount_points(scratch_directory, lock, mount_points)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        sys.exit(f"The sandbox cannot be set up, so the command did not run: {error}")
