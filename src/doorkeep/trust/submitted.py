"""The policy of the front end that submitted a task to a cluster. A worker applies it in addition to its own."""

from doorkeep.config.rules import Rule
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
from doorkeep.messages import JSONObject


def export_policies(settings: Settings) -> JSONObject:
    """Return each server's trust settings and rules as JSON, keyed by server name."""
    policies = {name: _export_policy(server) for name, server in settings.config.servers.items()}
    masked_policies: JSONObject = settings.secrets.mask_json(policies)
    return masked_policies


def _export_policy(server: Server) -> JSONObject:
    rules = [{"rule": rule.model_dump(exclude_unset=True), "origin": rule.origin} for rule in server.rules]
    return {
        "trust": "trusted" if server.is_trusted else "untrusted",
        "default": server.default,
        "read_only": server.read_only_tools,
        "rules": rules,
        "origin": server.origin,
    }


def apply_policy(server: Server, exported_policy: JSONObject) -> Server:
    """The worker's entry `server`, with the trust and the rules of `exported_policy`."""
    rules = []
    for exported_rule in exported_policy["rules"]:
        rule = Rule.model_validate(exported_rule["rule"])
        rule._origin = exported_rule["origin"]
        rules.append(rule)
    update = {key: exported_policy[key] for key in ("trust", "default", "read_only")}
    submitted_server = server.model_copy(update=update | {"rules": rules})
    submitted_server._origin = exported_policy["origin"]
    return submitted_server
