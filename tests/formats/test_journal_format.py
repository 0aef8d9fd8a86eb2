"""Golden tests of journal entries. entries.jsonl has every entry type, with a non-default value for each key."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from doorkeep import DoorkeepError, Host

ROWS = Path(__file__).with_name("entries.jsonl").read_text().splitlines()
ZERO_USAGE = '{"input_tokens":0,"output_tokens":0,"cache_read_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0}'

# Each row with only its required keys, and the same row after loading.
DEFAULTS = {
    '{"cwd":"/","type":"setup"}': (
        '{"cwd":"/","config":null,"choices":{},"schema":null,"allow":[],"on_ask":"pause","chosen_at":0,'
        '"has_context":false,"policies":{},"type":"setup","time":null}'
    ),
    '{"text":"a","type":"noted"}': '{"text":"a","restarted":{},"type":"noted","time":null}',
    '{"message":{"role":"assistant","blocks":[{"text":"a","type":"thinking"},{"text":"b","type":"text"},'
    '{"id":"c","name":"d","arguments":{},"type":"tool_use"}]},"stop":"end","usage":{},"cost":null,"type":"replied"}': (
        '{"message":{"role":"assistant","blocks":[{"text":"a","opaque":{},"type":"thinking"},'
        '{"text":"b","source":"model","type":"text"},'
        '{"id":"c","name":"d","arguments":{},"fault":null,"opaque":{},"type":"tool_use"}],"author":""},"stop":"end",'
        f'"usage":{ZERO_USAGE},"cost":null,"currency":"USD","constrained":false,"type":"replied","time":null}}'
    ),
    '{"usage":{},"cost":null,"type":"spent"}': (
        f'{{"usage":{ZERO_USAGE},"cost":null,"currency":"USD","type":"spent","time":null}}'
    ),
    '{"call_id":"c","server":"s","tool":"t","verdict":"ask","ground":"grant","reason":"r","type":"decided"}': (
        '{"call_id":"c","server":"s","tool":"t","verdict":"ask","ground":"grant","reason":"r","side_effects":false,'
        '"binding":"","launch":"","instance":"","definition":null,"losses":"","targets":null,"type":"decided",'
        '"time":null}'
    ),
    '{"call_id":"c","answer":{"approved":true},"type":"answered"}': (
        '{"call_id":"c","answer":{"approved":true,"scope":"once","argument":null,"note":"","stop":false,'
        '"by":"approver"},"type":"answered","time":null}'
    ),
    '{"result":{"call_id":"c","text":"a"},"outcome":"ok","type":"finished"}': (
        '{"result":{"call_id":"c","text":"a","is_error":false,"images":[],"type":"tool_result"},"outcome":"ok",'
        '"seconds":0,"kept":false,"type":"finished","time":null}'
    ),
    '{"cleared":2,"summarised":1,"type":"compacted"}': (
        '{"cleared":2,"summarised":1,"summary":"","words_from":0,"head":0,"type":"compacted","time":null}'
    ),
    '{"status":"done","unknown_key":1,"type":"ended"}': (
        '{"status":"done","error":null,"output":null,"seconds":0,"cause":null,"http_status":null,"type":"ended",'
        '"time":null}'
    ),
}


@pytest.fixture
def database(home):
    (home / "state").mkdir()
    (path := home / "state/sessions.db").write_bytes((Path(__file__).parent / "v1/state/sessions.db").read_bytes())
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        yield connection


def replace_rows(database, rows):
    database.execute("DELETE FROM entries")
    database.executemany("INSERT INTO entries VALUES ('sample', ?, ?)", enumerate(rows))


async def copy_rows(database):
    """Load the session, append its entries to a new one, and return the rows that were written."""
    async with Host.from_config({}) as host:
        await host.store.append_entries("copy", 0, await host.transcript("sample"))
    return [row for (row,) in database.execute("SELECT entry FROM entries WHERE session = 'copy' ORDER BY position")]


async def test_entries_round_trip_byte_for_byte(database):
    replace_rows(database, ROWS)
    assert await copy_rows(database) == ROWS


def test_show_prints_stored_form(project, database):
    replace_rows(database, ROWS)
    expected = '{"version":1,"session":"sample","entries":[' + ",".join(ROWS) + "]}\n"
    assert project.run_command("show", "sample", "--json").stdout == expected


async def test_missing_keys_take_their_defaults(database):
    replace_rows(database, DEFAULTS)
    assert list(map(json.loads, await copy_rows(database))) == list(map(json.loads, DEFAULTS.values()))


@pytest.mark.parametrize(
    "row",
    [
        '{"text":',
        "[]",
        "null",
        '{"text":"a"}',
        '{"type":"unknown"}',
        '{"type":"noted"}',
        '{"text":1,"type":"noted"}',
        '{"status":"unknown","type":"ended"}',
        '{"usage":[],"cost":null,"type":"spent"}',
        '{"cwd":"/","allow":"*","type":"setup"}',
        '{"blocks":["a"],"type":"tasked"}',
        '{"blocks":[{"type":"audio"}],"type":"tasked"}',
        '{"call_id":"c","answer":{"approved":"maybe"},"type":"answered"}',
    ],
)
async def test_invalid_entry_is_rejected(database, row):
    replace_rows(database, [row])
    async with Host.from_config({}) as host:
        with pytest.raises(DoorkeepError, match="Session sample is corrupt, or was written by a newer doorkeep"):
            await host.transcript("sample")
