"""Formats the results of trials as JSON rows, as a table, and as JUnit XML."""

from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from rich.cells import cell_len, set_cell_size

from doorkeep.config.models import ENVIRONMENT_MODEL_NAME
from doorkeep.evals.checks import Failure
from doorkeep.evals.runner import Trial
from doorkeep.messages import JSONObject
from doorkeep.text import escape_invisible, to_single_line

_MAX_LINE_LENGTH = 600


def build_rows(trials: Sequence[Trial]) -> list[JSONObject]:
    """Return one row for each case and model. `steps`, `tokens`, `cost` and `seconds` are means per trial."""
    groups: dict[tuple[int, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((id(trial.case), trial.model_name), []).append(trial)
    return [_build_row(group) for group in groups.values()]


def _build_row(trials: Sequence[Trial]) -> JSONObject:
    first_trial = trials[0]
    model_name = first_trial.model_name
    if model_name == ENVIRONMENT_MODEL_NAME:
        model_name = first_trial.settings.variables["LLM_MODEL"]
    results = [*trial.results for trial in trials]
    costs = [result.cost for result in results if result.cost is not None]
    failed_trials = [trial for trial in trials if trial.failures]
    unique_failures = dict.fromkeys(*trial.failures for trial in failed_trials)
    unique_notices = dict.fromkeys(*trial.notices for trial in failed_trials)
    trial_count = len(trials)
    pass_count = trial_count - len(failed_trials)
    return {
        "case": first_trial.case.name,
        "at": first_trial.case.source_location,
        "model": model_name,
        "runs": trial_count,
        "passed": pass_count,
        "pass_rate": pass_count / trial_count,
        "steps": sum(result.steps for result in results) / trial_count,
        "tokens": sum(result.usage.total for result in results) / trial_count,
        "cost": sum(costs) / trial_count if len(costs) == len(results) else None,
        "currency": results[0].currency if results else None,
        "seconds": sum(trial.seconds for trial in trials) / trial_count,
        "failures": [_encode_failure(failure) for failure in unique_failures],
        "notices": list(unique_notices),
    }


def _encode_failure(failure: Failure) -> JSONObject:
    return {"what": failure.check_name, "expected": failure.expected, "actual": failure.actual}


def format_table(rows: Sequence[JSONObject]) -> Iterator[str]:
    """Yield the lines of a table with one line for each case and one column for each model."""
    rows_by_model: dict[str, list[JSONObject]] = {}
    cells_by_case: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        rows_by_model.setdefault(row["model"], []).append(row)
        case_cells = cells_by_case.setdefault((row["case"], row["at"]), {})
        case_cells[row["model"]] = _format_status(row)

    table = [["case", *map(to_single_line, rows_by_model)]]
    for (case_name, _), case_cells in cells_by_case.items():
        statuses = [case_cells.get(model_name, "") for model_name in rows_by_model]
        table.append([to_single_line(case_name, 60), *statuses])
    table.append(["passed", *map(_format_pass_count, rows_by_model.values())])
    if any(row["cost"] for row in rows):
        table.append(["cost", *map(_format_total_cost, rows_by_model.values())])

    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(map(set_cell_size, cells, widths, strict=True)).rstrip()


def _format_status(row: JSONObject) -> str:
    status = "FAIL" if row["failures"] else "pass"
    if row["runs"] == 1:
        return status
    return f"{status} {row['passed']}/{row['runs']} {row['pass_rate']:.0%}"


def _format_pass_count(rows: Sequence[JSONObject]) -> str:
    pass_count = sum(row["passed"] for row in rows)
    trial_count = sum(row["runs"] for row in rows)
    return f"{pass_count}/{trial_count}"


def _format_total_cost(rows: Sequence[JSONObject]) -> str:
    if any(row["cost"] is None for row in rows):
        return "unknown"
    total_cost = sum(row["cost"] * row["runs"] for row in rows)
    return f"{total_cost:.4f} {rows[0]['currency'] or ''}"


def explain_failures(row: JSONObject) -> Iterator[str]:
    yield to_single_line(f"FAIL {row['case']} ({row['at']}) with {row['model']}")
    for failure in row["failures"]:
        yield f"  {to_single_line(failure['what'])}"
        for key in ("expected", "actual"):
            for index, line in enumerate(failure[key].split("\n")):
                label = key if index == 0 else ""
                yield f"    {label:8}  {to_single_line(line, _MAX_LINE_LENGTH)}"
    for notice in row["notices"]:
        yield f"  ! {to_single_line(notice, _MAX_LINE_LENGTH)}"


def format_junit(rows: Sequence[JSONObject]) -> bytes:
    failure_count = sum(bool(row["failures"]) for row in rows)
    suite = ElementTree.Element("testsuite", name="doorkeep eval", tests=str(len(rows)), failures=str(failure_count))
    for row in rows:
        attributes = {
            "name": _sanitize_xml_text(row["case"]),
            "classname": _sanitize_xml_text(row["model"]),
            "time": f"{row['seconds']:.3f}",
        }
        case = ElementTree.SubElement(suite, "testcase", attributes)
        if row["failures"]:
            failure = ElementTree.SubElement(case, "failure", message=f"{row['passed']} of {row['runs']} runs passed")
            failure.text = _sanitize_xml_text("\n".join(explain_failures(row)))
    return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))


def _sanitize_xml_text(text: str) -> str:
    """XML cannot represent U+FFFE or U+FFFF, even as character references."""
    return escape_invisible(text).replace("\ufffe", "?").replace("\uffff", "?")
