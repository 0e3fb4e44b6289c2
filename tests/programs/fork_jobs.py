"""Starts any number of jobs as fork_ranks.py does, and imports torch once for all of them.

Each line on stdin is a JSON list: the job's folder, and then the arguments of fork_ranks.py. The answer is a line with
the job's process group. The job writes to the file `console` in its folder.
"""

import json
import os
import sys

from fork_ranks import import_what_is_needed, launch

for line in sys.stdin:
    folder, size, port, script, *arguments = json.loads(line)
    import_what_is_needed(script)
    if not (pid := os.fork()):
        os.setsid()
        os.chdir(folder)
        console = os.open("console", os.O_WRONLY | os.O_APPEND)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(console, 1)
        os.dup2(console, 2)
        launch(size, port, script, *arguments)
    print(pid, flush=True)
