"""The start record says what was run, and holds no secret."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

from rankfilter.write.handlers.setup import gpus

import jobs

FILE = Path("logs/default-0.jsonl")
SET_UP = "import logging, rankfilter; rankfilter.configure(log_dir='logs', mask=[r'--license \\d+', 'patient-7'])"


def setup_of(*arguments, **env):
    """That of a new process with these arguments."""
    jobs.script(SET_UP)
    FILE.unlink(missing_ok=True)
    assert jobs.run(sys.executable, *arguments or ["script.py"], env={"RANK": 0, **env}).stderr == ""
    return jobs.read(FILE, notes=True)[0]["setup"]


def without_digits(text):
    return re.sub(r"#[0-9a-f]{4}$", "#", text)


def test_names_numbers_truth_values_and_paths_stay():
    Path("data set").mkdir()
    arguments = [
        *("--lr", "0.1", "--lr=3e-4", "-lr", "-1", "-n", "10_000", "--bf16", "True", "--amp=false", "--", "-"),
        *("a.b=3", "+a=3", "++model.lora_A=off", "~a=1", "db/x@y=2", "--batchSize=8", "--wav2vec2", "data set"),
        *("--out=data set", "--max-tokens", "512", "--pad_token_id=0", "--num_key_value_heads", "8", "--name="),
    ]
    assert setup_of("-u", "-m", "script", *arguments)["command"] == [sys.executable, "-u", "-m", "script", *arguments]


def test_any_other_value_becomes_a_digest():
    Path("patient-7").touch()
    cases = {
        "--name hunter2": "--name #",
        "--name=hunter2 model=hunter2": "--name=# model=#",
        "--password 123456 --api-key=123456 db.pin=1234": "--password # --api-key=# db.pin=#",
        "--hf_token 123456 --secret --hunter --wandbApiKey 5": "--hf_token # --secret # --wandbApiKey #",
        "-phunter2 -p123456 -pab=cd": "-p# -p# -p#",
        "-m hunter2": "-m #",
        "--x --Zk3jQ9xT1bWp_8sLq2 -8sLq2Zk3j": "--x # #",
        "aHVudGVyMg== YWJj= Zk3jQ9xT1bWp=1": "# # #",
        "https://me:hunter2@host/a?b=1 --url=s3://hunter2/b": "# --url=#",
        "/no/such/hunter2": "#",
        "12345678901234567890123456789012": "#",
        "--license 4242 patient-7 --data=patient-7 --patient-7": "--license # # --data=# #",
        "caf\udce9": "#",
    }
    command = setup_of("script.py", *" ".join(cases).split())["command"]
    assert list(map(without_digits, command[2:])) == " ".join(cases.values()).split()
    assert command == setup_of("script.py", *" ".join(cases).split())["command"]
    assert command[3] == command[4].removeprefix("--name=") != command[7]


def test_code_after_c_becomes_a_digest():
    assert list(map(without_digits, setup_of("-c", SET_UP)["command"][1:])) == ["-c", "#"]


def test_only_variables_that_matter_are_there_and_no_credentials():
    plain = {"NCCL_DEBUG": "INFO", "NCCL_IB_PKEY": "1", "TORCH_DISTRIBUTED_DEBUG": "DETAIL", "CUDA_VISIBLE_DEVICES": ""}
    secret = {"TORCH_API_KEY": "1", "FI_AUTH_KEY_0": "1", "NCCL_PASSWORD_FILE": "x", "UCX_A": "https://token@host"}
    secret |= {"XLA_FLAGS": "--password=x", "CUDA_A": "a-long-enough-value", "HSA_A": "patient-7"}
    others = {"MY_TOKEN": "a-long-enough-value", "TORCHELASTIC_MAX_RESTARTS": 1, "DATABASE": "x"}
    setup = setup_of(**plain, **secret, **others, NCCL_BYTES="caf\udce9")
    assert {name: without_digits(text) for name, text in setup.items() if name.isupper()} == {
        **{name: jobs.OFFLINE[name] for name in ("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS")},
        **plain,
        **dict.fromkeys(secret, "#"),
        "NCCL_BYTES": "caf\\udce9",
    }


def test_run_leaves_its_own_dump_path_out_and_applies_its_masks():
    jobs.under_run("", flags=["--mask=eth7"], env={"RANK": 0, "NCCL_SOCKET_IFNAME": "eth7"})
    setup = jobs.read(FILE, notes=True)[0]["setup"]
    assert "TORCH_FR_DUMP_TEMP_FILE" not in setup and without_digits(setup["NCCL_SOCKET_IFNAME"]) == "#"


def test_huge_setup_is_cut_and_says_so():
    setup = setup_of("script.py", "x" * 100_000, *range(20_000), **{f"NCCL_{n}": "é" * 600 for n in range(100)})
    assert len(json.dumps(setup, separators=(",", ":"))) <= 8192
    assert setup["command"][-1] == f"[... {20_003 - len(setup['command']) + 1} items cut ...]"
    assert "characters cut" in setup["NCCL_0"] and "items cut" in setup["..."]


def test_short_lines_and_small_parts_leave_the_notes_whole():
    code = """
        import logging, rankfilter
        logging.root.addHandler(handler := rankfilter.RankFileHandler("logs/default-0.jsonl", max_bytes=1000))
        handler.setFormatter(rankfilter.JsonFormatter(max_line_bytes=500))
        for step in range(100):
            logging.warning("step %d", step)
    """
    jobs.python(code, env={"RANK": 0, **{f"NCCL_SETTING_{n}": n for n in range(100)}})
    notes = [jobs.read(path, notes=True)[0] for path in Path("logs").glob("*.jsonl*")]
    assert 2 < len(notes) < 15 and notes[0]["setup"]["NCCL_SETTING_99"] == "99"
    assert all((note["setup"], note["launch"]) == (notes[0]["setup"], notes[0]["launch"]) for note in notes)


def test_versions_are_the_installed_ones_whatever_is_imported():
    for name in ("vllm-1.2+cu12.dist-info", "nvidia_nccl_cu12-2.27.3.dist-info", "Flax-0.1-py3.11.egg-info"):
        Path("site", name).mkdir(parents=True)
    Path("site/vllm.py").write_text("__version__ = '1.2'")
    Path("site/sglang.py").write_text("__version__ = '0.4'")
    path = os.pathsep.join([os.path.abspath("site"), os.environ.get("PYTHONPATH", "")])
    before, after = (setup_of("-c", code + SET_UP, PYTHONPATH=path) for code in ("", "import vllm, sglang; "))
    expected = {"python": platform.python_version(), "vllm": "1.2+cu12", "nccl": "2.27.3", "flax": "0.1"}
    expected |= {found.name: found.version for found in importlib.metadata.distributions(name="torch")}
    assert before.items() >= expected.items() and after.items() >= {**expected, "sglang": "0.4"}.items()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_commit_is_the_one_that_git_names():
    def git(*arguments, folder="code"):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        return jobs.run("git", "-C", folder, *identity, *arguments, env={"HOME": os.getcwd()}).stdout.strip()

    def check(folder):
        Path(folder, "deep").mkdir(exist_ok=True)
        script = jobs.script(SET_UP, name=f"{folder}/deep/train.py")
        assert setup_of(script)["commit"] == git("rev-parse", "HEAD", folder=folder)

    git("init", "code", folder=".")
    assert "commit" not in setup_of(jobs.script(SET_UP, name="code/train.py"))
    git("commit", "--allow-empty", "-m", "one"), check("code")
    git("worktree", "add", "-b", "a/b", "../tree"), git("commit", "--allow-empty", "-m", "two"), check("tree")
    git("pack-refs", "--all"), check("code"), check("tree")
    git("checkout", "--detach", "HEAD~"), check("code")
    os.rename("script.py", "outside.py"), os.chdir("tree")
    assert setup_of("../outside.py")["commit"] == git("rev-parse", "HEAD", folder=".")


def test_gpus_are_counted_by_model():
    assert gpus.describe("sys") == {"gpu": "", "driver": ""}
    for slot, device in enumerate(["0x2330", "0x2330", "0x20b2"]):
        (folder := Path(f"sys/bus/pci/drivers/nvidia/0000:0{slot}:00.0")).mkdir(parents=True)
        (folder / "vendor").write_text("0x10de\n"), (folder / "device").write_text(f"{device}\n")
    Path("sys/bus/pci/drivers/nvidia/unbind").touch()
    Path("sys/module/nvidia").mkdir(parents=True)
    Path("sys/module/nvidia/version").write_text("550.54.15\n")
    assert gpus.describe("sys") == {"gpu": "1 x NVIDIA 10de:20b2, 2 x NVIDIA 10de:2330", "driver": "550.54.15"}
