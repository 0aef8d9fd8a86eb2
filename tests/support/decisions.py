"""Helpers that authorize a call without a running server, and that read a host's unaccepted pin changes."""

from doorkeep.config.launch import Launch
from doorkeep.trust.authorizer import Permissions, ResolvedCall, authorize_call


def decide_call(policy, tool, arguments, typed=(), allow=()):
    call = ResolvedCall(tool, arguments, Launch(policy.directory, "", ""), binding="")
    return authorize_call(call, [policy], Permissions(allow_patterns=allow, typed_texts=typed))


def get_changes(host):
    return {status.name: status.changes for status in host.describe_servers() if status.changes}
