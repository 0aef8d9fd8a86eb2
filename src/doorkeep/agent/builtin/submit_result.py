"""`submit_result`: the model submits a structured answer as this tool's arguments."""

from functools import lru_cache

from doorkeep.agent.builtin.definition import define_builtin_tool
from doorkeep.agent.output_schema import OutputSchema
from doorkeep.calls import Effects
from doorkeep.config.schema import SUBMIT_RESULT
from doorkeep.invocation import Invocation, ToolOutput
from doorkeep.tools.catalog import RegisteredTool

_DESCRIPTION = "Hand in the final answer. This ends the task."
_EFFECTS = Effects(read_only=True, forwards_arguments=False)


@lru_cache(maxsize=16)  # Runs with the same pydantic class share one `OutputSchema`.
def create_submit_result(output_schema: OutputSchema) -> RegisteredTool:
    async def submit_result(invocation: Invocation) -> ToolOutput:
        if errors := output_schema.find_errors(output_schema.unwrap_value(invocation.arguments)):
            return ToolOutput(f"Correct this and call {SUBMIT_RESULT} again:\n{errors}", is_error=True)
        return ToolOutput("Accepted.")

    return define_builtin_tool(SUBMIT_RESULT, _DESCRIPTION, output_schema.provider_schema, _EFFECTS, submit_result)
