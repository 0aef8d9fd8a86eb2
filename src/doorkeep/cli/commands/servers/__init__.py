"""`doorkeep servers`, with one module for each subcommand."""

from doorkeep.cli.commands.servers.add import add_server
from doorkeep.cli.commands.servers.import_ import import_host_servers
from doorkeep.cli.commands.servers.list import list_servers
from doorkeep.cli.commands.servers.login import log_in_to_server
from doorkeep.cli.commands.servers.logout import log_out_of_server
from doorkeep.cli.commands.servers.remove import remove_server
from doorkeep.cli.groups import DefaultListGroup

servers_group = DefaultListGroup(
    "servers",
    [add_server, import_host_servers, list_servers, log_in_to_server, log_out_of_server, remove_server],
    help="List, add, remove and import servers, and log in to them.",
)
