from doorkeep import Answer
from doorkeep.journal.entries import AnswerEntry, DecisionEntry
from support.endpoint import call_reply


async def test_journal_records_each_decision_with_rule_and_approver(project, create_approver):
    rules = [{"allow": "write", "when": {"n": {"equals": 0}}}, {"deny": "write", "when": {"n": {"equals": 1}}}]
    project.configure({"probe": project.probe.build_entry(trust="trusted", rules=rules)})
    project.add_replies(call_reply("probe__read"), *(call_reply("probe__write", {"n": n}) for n in range(5)), "Done.")
    async with project.create_host() as host:
        paused_result = await host.run("Go")
        approver = create_approver(Answer(True, "tool", by="on call"))
        await host.deny(paused_result.session, paused_result.pending[0].id, by="ticket 7", approver=approver)
        entries = await host.transcript(paused_result.session)
    expected = [
        ("allow", "a read-only tool of the trusted server probe"),
        ("allow", f"the allow rule at {project.config_path}:"),
        ("deny", f"the deny rule at {project.config_path}:"),
        ("ask", "write is not marked read-only"),
        ("deny", "the user denied it (ticket 7)"),
        ("ask", "write is not marked read-only"),
        ("allow", "the user approved it (on call)"),
        ("allow", "grant "),
    ]
    decision_entries = [entry for entry in entries if isinstance(entry, DecisionEntry)]
    for entry, (verdict, reason) in zip(decision_entries, expected, strict=True):
        assert entry.verdict == verdict and entry.reason.startswith(reason)
    answers = [(entry.answer.scope, entry.answer.by) for entry in entries if isinstance(entry, AnswerEntry)]
    assert answers == [("once", "ticket 7"), ("tool", "on call")]
    stdout = project.run_command("show", paused_result.session).stdout
    assert "ticket 7" in stdout and "the deny rule at" in stdout
