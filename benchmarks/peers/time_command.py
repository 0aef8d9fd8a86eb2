"""Runs a command, and prints its duration, peak memory and output as JSON.

This script imports little, because a child's peak memory is at least that of its parent.
"""

import json
import os
import subprocess
import sys
import time

start_time = time.monotonic()
last_output_time = start_time
process = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
chunks = []
while chunk := process.stdout.read1(1 << 20):
    chunks.append(chunk)
    last_output_time = time.monotonic()
_, wait_status, usage = os.wait4(process.pid, 0)
report = {
    "total_seconds": time.monotonic() - start_time,
    "last_output_time": last_output_time,
    "megabytes": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    "exit_code": os.waitstatus_to_exitcode(wait_status),
    "stdout": b"".join(chunks).decode(),
}
print(json.dumps(report))
