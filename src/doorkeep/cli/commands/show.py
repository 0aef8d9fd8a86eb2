"""`doorkeep show`."""

import click
lazy from pydantic_core import to_json

from doorkeep.cli.options import json_option, session_argument
from doorkeep.errors import UsageError
lazy from doorkeep.cli.session_store import query_store
lazy from doorkeep.cli.ui.transcript import build_sections, render_markdown, render_text
lazy from doorkeep.journal.codec import encode_entry


@click.command("show")
@session_argument()
@click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown.")
@click.option("--full", is_flag=True, help="Include the model's thinking, and do not truncate results or attachments.")
@json_option
def show_session(session: str, as_markdown: bool, full: bool, as_json: bool) -> None:
    """Print a session: its messages, and each call with its decision, reason and approver."""
    if as_markdown and as_json:
        raise UsageError("Pass --markdown or --json, not both.")
    journal = query_store(lambda store: store.load_entries(session))
    if as_json:
        document = {"version": 1, "session": session, "entries": [encode_entry(entry) for entry in journal]}
        click.echo(to_json(document, ensure_ascii=True).replace(b"\x7f", rb"\u007f"))
        return
    render_sections = render_markdown if as_markdown else render_text
    sections = list(build_sections(journal, full=full))
    click.echo("\n".join(render_sections(session, sections)))
