"""The verdict on each sample, so that no change to the reading side alters one unnoticed.

If a change is meant, run this file with FREEZE=1 and read the difference in tests/samples/verdicts.json.
"""

import json
import os

import jobs
from logs import launches

SAMPLES = jobs.ROOT / "tests/samples"
FROZEN = SAMPLES / "verdicts.json"
KEYS = ("verdict", "cause", "action", "culprits", "victims", "summary", "proof")
IS_FREEZING = "FREEZE" in os.environ


def inputs():
    for folder in sorted((SAMPLES / "faults").iterdir()):
        parts = sorted(f"faults/{folder.name}/{path.name}" for path in folder.iterdir())
        yield from ([part] for part in parts)
        if len(parts) > 1:
            yield parts[::-1]
    yield from ([f"why/{path.name}"] for path in sorted((SAMPLES / "why").glob("*.log")))


def brief(launch):
    launch["proof"] = [f"{os.path.basename(proof['file'])}:{proof['line']}" for proof in launch["proof"]]
    return [launch[key] for key in KEYS]


def test_verdicts_on_the_samples_stay_as_they_are(monkeypatch):
    monkeypatch.chdir(SAMPLES)
    found = {" ".join(paths): list(map(brief, launches(*paths))) for paths in inputs()}
    if IS_FREEZING:
        lines = (f"{json.dumps(name)}: {json.dumps(verdicts)}" for name, verdicts in found.items())
        FROZEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert found == json.loads(FROZEN.read_text())
