"""Detects calls of read-only tools that could send data to an external address."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from doorkeep.calls import Tool
from doorkeep.messages import JSONObject
from doorkeep.text import iterate_strings, remove_invisible
from doorkeep.trust.origins import iterate_leaves

_WEB_ADDRESS = re.compile(r"(?i)https?://|www\.")
# A URL as lenient parsers accept it. A host is required, so "http://" and "HTTP: status codes" do not match.
_URL_ARGUMENT = re.compile(r"(?i)[\s\x00-\x1f\ufeff]*" + r"[\t\n\r]*+".join([*"http", "s?", r":[/\\\t\n\r]*+[^ ]"]))
_LEADING_PUNCTUATION = "\"'`\u201c\u201e\u2018\u00ab\u00bb<(["
_TRAILING_PUNCTUATION = "\"'`\u201c\u201d\u2019\u00ab\u00bb>)].,;:!?\u2026\u3002"

_ADDRESS = re.compile(
    r"""(?ix)
    (?: (?: [a-z] [a-z\d+-]*+ : )+ (?= [a-z] [a-z\d+]*+ :// ) )?  # a wrapper, such as view-source:
    (?P<prefix>
        (?: https? | ftp | wss? ) : [/\\]*+  # URL parsers accept these with any number of slashes
        | (?: s?ftps? | ssh | git | smb | gopher | telnet | ldaps? ) ://
        | [/\\]{2}
    )?
    (?: [a-z] [a-z\d+]*+ :// )?  # any other scheme may also name a local resource
    (?P<user> [^\s/@]++ @ )?
    (?P<host> \[ [\da-f:.]+ \] | [\w%.-]++ )
    (?P<port> : \d++ )?
    (?: (?P<path> [?:] \S .* | [/\\] .+ ) | [/?]? (?: \# .* )? )
    """
)
_DOMAIN = re.compile(r"(?i)(?:[\w%-]++\.)+(?!js$)(?:[^\W\d_]{2,}|xn--[\w-]+)\.?")  # Excludes Node.js.
_IP_ADDRESS = re.compile(r"(?i)\[.+\]|localhost|(?:(?:0x[\da-f]+|\d+)\.){3}(?:0x[\da-f]+|\d+)|0x[\da-f]{8}|\d{9,10}")
_SHORT_IP_ADDRESS = re.compile(r"(?i)(?:(?:0x[\da-f]+|\d+)\.){1,2}(?:0x[\da-f]+|\d+)")
_QUERY_STRING = re.compile(r"[^ ?]*+\?[^ =]++=")
_FILE_EXTENSION = re.compile(
    r"(?i)\.(?:[cm]?[jt]sx?|bak|cfg|conf|cpp|cs|css|csv|docx?|gif|go|gz|html?|ini|java|jpe?g|jsonl?|lock|log|md|pdf|php"
    r"|png|pptx?|py|rb|rs|rst|sh|sql|svg|toml|txt|xlsx?|xml|ya?ml|zip)$"
)
_HOST_ARGUMENT = re.compile(r"(?i)(?:url|host|host_?name|domain|endpoint|site|server|href|link)s?$")
_TARGET_ARGUMENT = re.compile(r"(?i)(?:target|uri|address|source|src|destination|remote)(?:e?s)?$")
_SEARCH_ARGUMENT = re.compile(r"(?i)^q$|(?:query|[jc]ql|search|keyword|term|pattern|regex|filter|text|title)s?$")
_NAME_ARGUMENT = re.compile(r"(?i)(?:path|file|dir|directory|folder|name|id|identifier|key|field|expand|properties)s?$")


def find_untyped_outbound(
    tool: Tool, arguments: JSONObject, typed_texts: Sequence[str], directory: Path | None
) -> str | None:
    """Return the first string in `arguments` that could exfiltrate data. `directory` is None for a remote server."""
    open_world_hint = tool.get_annotation("openWorldHint")
    addresses = set(filter(_URL_ARGUMENT.match, iterate_strings(arguments, keys=True)))
    if not isinstance(open_world_hint, bool):  # The MCP specification defaults the hint to true.
        addresses.update(_find_schemeless_addresses(arguments, directory))
    if open_world_hint is not True and not addresses:
        return None

    schema_literals: set[str] = set()
    property_names: set[str] = set()
    _collect_schema_strings(tool.schema, schema_literals, property_names)
    typed_tokens = [token.lstrip(_LEADING_PUNCTUATION) for token in " ".join(typed_texts).split()]
    for text in iterate_strings(arguments):
        if text in schema_literals:
            continue
        is_address = bool(_WEB_ADDRESS.match(text)) or text in addresses
        if not is_address or not _is_typed(text, typed_tokens):
            return text
    # The model also chooses any key that the schema does not declare, as in {"params": {"<data>": 1}}.
    # A schema without properties accepts any top-level key.
    declared_names = property_names or set(arguments)
    return min(_collect_keys(arguments) - declared_names, default=None)


def _is_typed(address: str, typed_tokens: Sequence[str]) -> bool:
    suffixes = (token.removeprefix(address) for token in typed_tokens if token.startswith(address))
    return any(not suffix.strip(_TRAILING_PUNCTUATION) for suffix in suffixes)


def _collect_keys(arguments: JSONObject) -> set[str]:
    """Return the keys at any depth of `arguments` that do not also occur as values."""
    return set(iterate_strings(arguments, keys=True)) - set(iterate_strings(arguments))


def _find_schemeless_addresses(arguments: JSONObject, directory: Path | None) -> Iterator[str]:
    for name, value in iterate_leaves("", arguments):
        if isinstance(value, str) and _is_address(name, value, directory):
            yield value
    for key in _collect_keys(arguments):
        if _is_address("name", key, directory):
            yield key


def _is_address(argument_name: str, value: str, directory: Path | None) -> bool:
    """Whether `value` is a network address. `argument_name` disambiguates it from a file name."""
    text = re.sub(r"[\t\n\r]", "", unicodedata.normalize("NFKC", remove_invisible(value))).strip()
    address = _ADDRESS.fullmatch(text.replace("\u3002", "."))
    if not address:
        return False
    host = address["host"]
    is_domain = bool(_DOMAIN.fullmatch(host))
    is_intranet_url = address["port"] and address["path"] and host[0].isalpha()
    has_query = _QUERY_STRING.match(address["path"] or "")
    if not (is_domain or _IP_ADDRESS.fullmatch(host) or is_intranet_url):
        # `intranet/a` is also a relative path, and the short IPv4 address `1.2.3` is also a version.
        is_host_argument = _HOST_ARGUMENT.search(argument_name) and (address["path"] or "").startswith("/")
        return bool(is_host_argument or (_SHORT_IP_ADDRESS.fullmatch(host) and (has_query or address["prefix"])))
    if address["prefix"] or _HOST_ARGUMENT.search(argument_name) or has_query:
        return True
    is_search = _SEARCH_ARGUMENT.search(argument_name)
    if is_search and (" " in text or "\\" in text):  # Several search terms, or a regular expression.
        return False
    if directory and os.path.lexists(directory / value):
        return False
    if address["path"] and (address["user"] or address["path"][0] != ":"):  # Excludes `main.py:10:5`.
        return True
    # A bare host name carries data only in a subdomain.
    has_subdomain = is_domain and host.count(".") > 1
    if _TARGET_ARGUMENT.search(argument_name):
        return not address["user"] and (has_subdomain or not _FILE_EXTENSION.search(host))
    is_name = is_search or address["user"] or _NAME_ARGUMENT.search(argument_name) or _FILE_EXTENSION.search(host)
    return has_subdomain and text.isascii() and not is_name


def _collect_schema_strings(schema: object, literals: set[str], property_names: set[str]) -> None:
    """Add the `enum` and `const` strings of `schema` to `literals`, and its property names to `property_names`."""
    if isinstance(schema, dict):
        if isinstance(schema.get("enum"), list):
            literals.update(iterate_strings(schema["enum"]))
        if isinstance(schema.get("const"), str):
            literals.add(schema["const"])
        if isinstance(schema.get("properties"), dict):
            property_names.update(schema["properties"])
        for subschema in schema.values():
            _collect_schema_strings(subschema, literals, property_names)
    elif isinstance(schema, list):
        for subschema in schema:
            _collect_schema_strings(subschema, literals, property_names)
