"""Measures `doorkeep eval` on 500 scripted cases, including start-up: python benchmarks/bench_evals.py

The cases are copies of those in tests/evals/cases. Each has its own file, working directory, host and `files` server.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

CASES_DIRECTORY = Path(__file__).parents[1] / "tests" / "evals" / "cases"
CASE_COUNT = 500
ROUND_COUNT = 3


def copy_cases(output_directory):
    shutil.copy(CASES_DIRECTORY / "config.yaml", output_directory)
    case_paths = sorted(CASES_DIRECTORY.glob("*.eval.yaml"))
    for index, case_path in enumerate(islice(cycle(case_paths), CASE_COUNT)):
        shutil.copy(case_path, output_directory / f"{index}.eval.yaml")


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_eval_command(directory):
    start_time = time.perf_counter()
    initial_cpu_seconds = get_child_cpu_seconds()
    process = subprocess.run(
        [sys.executable, "-m", "doorkeep", "eval", directory],
        env=os.environ | {"DOORKEEP_HOME": str(directory / "home")},
        capture_output=True,
        text=True,
        check=True,
    )
    elapsed_seconds = time.perf_counter() - start_time
    cpu_seconds = get_child_cpu_seconds() - initial_cpu_seconds
    print(f"{CASE_COUNT} cases in {elapsed_seconds:.1f} s ({cpu_seconds:.1f} s of CPU time)")
    print(" ", process.stdout.splitlines()[-1])


def main(directory):
    copy_cases(directory)
    for _ in range(ROUND_COUNT):
        measure_eval_command(directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
