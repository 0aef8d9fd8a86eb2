"""The sandbox's system call filter, as the classic BPF program that bubblewrap's `--seccomp` loads."""

import errno
import struct
from typing import NamedTuple


class Architecture(NamedTuple):
    audit_id: int
    keyring_calls: tuple[int, ...]  # add_key, request_key, keyctl
    socket: int
    socketpair: int


# Keyed by `os.uname().machine`. All these architectures are little-endian.
ARCHITECTURES = {
    "x86_64": Architecture(0xC000003E, (248, 249, 250), 41, 53),
    "aarch64": Architecture(0xC00000B7, (217, 218, 219), 198, 199),
    "riscv64": Architecture(0xC00000F3, (217, 218, 219), 198, 199),
}

# BPF opcodes.
_LOAD = 0x20
_AND = 0x54
_JUMP_EQUAL = 0x15
_JUMP_AT_LEAST = 0x35
_RETURN = 0x06

# Offsets in `struct seccomp_data`.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_FIRST_ARGUMENT_OFFSET = 16
_SECOND_ARGUMENT_OFFSET = 24

_RETURN_ALLOW = 0x7FFF0000
_RETURN_ERRNO = 0x00050000
_X32_BIT = 0x40000000
_IO_URING_SETUP = 425

_AF_UNIX = 1
_SOCK_STREAM = 1
_SOCK_SEQPACKET = 5
_SOCK_TYPE_MASK = 0xF


def build_filter(architecture: Architecture, *, deny_unix_sockets: bool) -> bytes:
    """Deny the kernel keyrings, which no namespace isolates, and other ABIs, whose system call numbers differ."""
    allow = _encode_instruction(_RETURN, _RETURN_ALLOW)
    unsupported = _encode_instruction(_RETURN, _RETURN_ERRNO | errno.ENOSYS)
    program = _encode_instruction(_LOAD, _ARCHITECTURE_OFFSET)
    program += _encode_instruction(_JUMP_EQUAL, architecture.audit_id, skip_if_true=1) + unsupported
    program += _encode_instruction(_LOAD, _NUMBER_OFFSET)
    program += _encode_instruction(_JUMP_AT_LEAST, _X32_BIT, skip_if_false=1) + unsupported
    program += b"".join(_encode_branch(number, unsupported) for number in architecture.keyring_calls)
    if deny_unix_sockets:
        deny = _encode_instruction(_RETURN, _RETURN_ERRNO | errno.EPERM)
        check_family = _encode_instruction(_LOAD, _FIRST_ARGUMENT_OFFSET) + _encode_branch(_AF_UNIX, deny) + allow
        # A datagram socket can send to any address, even if it is one of a pair.
        check_type = _encode_instruction(_LOAD, _SECOND_ARGUMENT_OFFSET) + _encode_instruction(_AND, _SOCK_TYPE_MASK)
        check_type += _encode_branch(_SOCK_STREAM, allow) + _encode_branch(_SOCK_SEQPACKET, allow) + deny
        program += _encode_branch(architecture.socket, check_family)
        program += _encode_branch(architecture.socketpair, check_type)
        program += _encode_branch(_IO_URING_SETUP, unsupported)  # io_uring creates sockets without socket(2).
    return program + allow


def _encode_instruction(opcode: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("<HBBI", opcode, skip_if_true, skip_if_false, operand)


def _encode_branch(value: int, body: bytes) -> bytes:
    """Run `body`, which must return, if the accumulator equals `value`."""
    return _encode_instruction(_JUMP_EQUAL, value, skip_if_false=len(body) // 8) + body
