"""What `ship` takes for 1,024 ranks, and what it sends, beside `--all` and beside one rank alone.

python benchmarks/ship_cost.py [STEPS]
"""

import http.server
import os
import subprocess
import sys
import tempfile
import threading
import time

from synthetic import RANKS, append, bare_parse, line, step_line

STEPS = int(sys.argv[1]) if sys.argv[1:] else 100
received = []


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        received.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def write(folder, differ):
    start = time.time() - STEPS
    for rank in range(RANKS):
        lines = [line(rank, 1, start, "rank started", "rankfilter", lifecycle="start")]
        for step in range(STEPS):
            same = line(rank, step + 2, start + step, f"step {step} loss 2.0000")
            lines.append(step_line(rank, step, start + step) if differ else same)
        append(folder, rank, b"".join(lines))


def ship(url, *arguments):
    """Its CPU time, its peak memory in MB, and the bytes that it sent."""
    received.clear()
    with tempfile.TemporaryDirectory() as own:
        command = [sys.executable, "-m", "rankfilter", "ship", "--endpoint", url, "--state", f"{own}/state", *arguments]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10, sum(received)


server = http.server.HTTPServer(("127.0.0.1", 0), Receiver)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}"
for differ in (False, True):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, differ)
        peer, one_rank = bare_parse(folder), ship(url, f"{folder}/default-0.jsonl")[2]
        print("every rank has a loss of its own" if differ else "all ranks log the same")
        for flags in ([], ["--all"]):
            cpu, memory, sent = ship(url, *flags, folder)
            speed = f"{RANKS * STEPS / cpu:,.0f} records a second ({cpu / peer:.0f} times a bare parse)"
            print(
                f"  {' '.join(['ship', *flags]):11} {speed}, {memory} MB; {sent / one_rank:.1f} times one rank's bytes"
            )
