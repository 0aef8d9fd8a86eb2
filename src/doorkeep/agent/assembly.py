"""Constructs the components of one run. Each part receives only the collaborators that it uses."""

from dataclasses import dataclass
from functools import partial

from doorkeep.agent.active_model import ActiveModel
from doorkeep.agent.budget import Budget
from doorkeep.agent.context.compaction import Compactor
from doorkeep.agent.context.large_results import ResultFormatter
from doorkeep.agent.context.request import RequestBuilder
from doorkeep.agent.context.summary import Summarizer
from doorkeep.agent.context.tool_selection import ToolSelection
from doorkeep.agent.context.toolset import Toolset
from doorkeep.agent.gate.approvals import Approvals
from doorkeep.agent.gate.execution import Executor
from doorkeep.agent.gate.gate import Gate
from doorkeep.agent.loop import AgentLoop
from doorkeep.agent.model_call import ModelCaller
from doorkeep.agent.output_schema import OutputSchema
from doorkeep.agent.run import Run
from doorkeep.agent.run_events import RunEvents
from doorkeep.agent.server_watch import ServerWatch
from doorkeep.agent.termination import Termination
from doorkeep.calls import Approver, Reviewer
from doorkeep.events import Listener
from doorkeep.journal.session import Session
from doorkeep.runtime.live_config import LiveConfig
from doorkeep.runtime.run_config import RunConfig
from doorkeep.runtime.services import HostServices
from doorkeep.trust.run_grants import RunGrants


@dataclass(frozen=True)
class CallerInputs:
    """The caller's arguments for one run that the journal cannot store."""

    approver: Approver | None
    reviewer: Reviewer | None
    grants: RunGrants
    listener: Listener | None
    output_schema: OutputSchema | None
    tool_context: object


def assemble_run(services: HostServices, session: Session, run_config: RunConfig, inputs: CallerInputs) -> Run:
    settings, servers, registry = services.settings, services.servers, services.registry
    secrets, output_schema = settings.secrets, inputs.output_schema

    events = RunEvents(inputs.listener, secrets)
    active_model = ActiveModel(services.models, run_config, events)
    budget = Budget(session, run_config, active_model, services.models)
    server_watch = ServerWatch(session, servers, registry, inputs.reviewer, run_config.deadline, events)

    result_formatter = ResultFormatter(session, run_config, active_model, secrets)
    selection = ToolSelection(session, registry, run_config, active_model)
    submitted_schema = output_schema if run_config.config.structured_output == "tool" else None
    toolset = Toolset(session, selection, result_formatter, submitted_schema)

    approvals = Approvals(session, settings, run_config, registry, inputs.approver, inputs.grants, events)
    executor = Executor(session, run_config, servers, registry, result_formatter, events, inputs.tool_context)
    gate = Gate(session, registry, toolset.get_builtin_tools, approvals, executor, server_watch)

    request_builder = RequestBuilder(
        session, run_config, active_model, budget, toolset, registry, output_schema, secrets
    )
    summarizer = Summarizer(session, run_config, active_model, budget, secrets)
    compactor = Compactor(session, active_model, budget, summarizer, events)
    model_caller = ModelCaller(session, run_config, active_model, budget, request_builder, compactor, events, secrets)

    termination = Termination(session, run_config, output_schema, registry, budget)
    reload_config = partial(_reload_config, services.live_config, session, run_config)
    loop = AgentLoop(session, gate, model_caller, budget, termination, server_watch, reload_config)
    return Run(session, run_config, loop, output_schema, events, secrets)


async def _reload_config(live_config: LiveConfig, session: Session, run_config: RunConfig) -> None:
    with run_config.deadline.pause_timer():  # The user may be asked for consent.
        await live_config.reload_files()
    setup_entry = run_config.build_setup_entry()
    if setup_entry != session.setup:
        await session.append_entries(setup_entry)
