"""One module for each command. To add a command, create its module and register it in `COMMANDS`."""

from doorkeep.cli.commands.approve import approve_calls
from doorkeep.cli.commands.batch import run_batch
from doorkeep.cli.commands.call import call_tool
from doorkeep.cli.commands.chat import start_chat
from doorkeep.cli.commands.deny import deny_calls
from doorkeep.cli.commands.doctor import check_setup
from doorkeep.cli.commands.eval import evaluate_cases
from doorkeep.cli.commands.explain import explain_call
from doorkeep.cli.commands.grants import manage_grants
from doorkeep.cli.commands.init import initialize_config
from doorkeep.cli.commands.replay import replay_sessions
from doorkeep.cli.commands.resume import resume_session
from doorkeep.cli.commands.run import run_task
from doorkeep.cli.commands.serve import start_server
from doorkeep.cli.commands.servers import servers_group
from doorkeep.cli.commands.sessions import sessions_group
from doorkeep.cli.commands.show import show_session
from doorkeep.cli.commands.tools import list_tools
from doorkeep.cli.commands.trust import accept_changes
from doorkeep.cli.commands.worker import start_worker

COMMANDS = [
    approve_calls,
    run_batch,
    call_tool,
    start_chat,
    deny_calls,
    check_setup,
    evaluate_cases,
    explain_call,
    manage_grants,
    initialize_config,
    replay_sessions,
    resume_session,
    run_task,
    start_server,
    servers_group,
    sessions_group,
    show_session,
    list_tools,
    accept_changes,
    start_worker,
]
