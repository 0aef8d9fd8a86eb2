"""Checks that a continued run has the Python tools and the `context`, neither of which a session stores."""

from collections.abc import Mapping

from doorkeep.calls import Call
from doorkeep.config.schema import PYTHON_SERVER
from doorkeep.errors import UsageError
from doorkeep.tools.python import PythonTool


def check_python_call(call: Call, python_tools: Mapping[str, PythonTool[..., object]], *, lacks_context: bool) -> None:
    """Raise `UsageError` if `call` needs a Python tool or a `context` that was not passed again."""
    if call.server != PYTHON_SERVER:
        return
    if call.tool not in python_tools:
        raise UsageError(
            f"{call.id} calls the Python tool {call.tool}, which this host does not have, so it was not run. "
            "Deny it, or continue from the program that passes that tool in `tools=`."
        )
    if lacks_context and python_tools[call.tool].accepts_context:
        raise UsageError(
            f"{call.id} calls the Python tool {call.tool}, which takes the run's `context`, so it was not run. "
            "The context is not stored: pass `context=` again."
        )
