import asyncio
import inspect
import os

import pytest

from rankfilter import is_primary, primary_only, run_once, set_identity, tracker

import jobs


@pytest.mark.parametrize(
    ("options", "primaries"),
    [
        ({}, [0]),
        ({"rank": 2}, [2]),
        ({"rank": -1}, [7]),
        ({"rank": "last"}, [7]),
        ({"per": "node"}, [0, 4]),
        ({"per": "node", "rank": "last"}, [3, 7]),
        ({"per": "role"}, [0, 6]),
        ({"per": "role", "rank": -1}, [5, 7]),
    ],
)
def test_all_three_choose_alike_when_called_whatever_is_shown(options, primaries):
    os.environ["RANKFILTER_RANKS"] = "all"
    gated = primary_only(**options)(lambda: True)
    for rank in jobs.each_rank():
        answers = is_primary(**options), bool(gated()), bool(tracker(lambda: True, **options))
        assert answers == (rank in primaries,) * 3


@pytest.mark.parametrize(
    ("options", "builders"),
    [
        ({"roles": ["producer"]}, [6]),
        ({"roles": "trainer", "rank": -1}, [5]),
        ({"roles": ["trainer", "producer"]}, [0, 6]),
        ({"roles": ["trainer"], "per": "node"}, [0, 4]),
    ],
)
def test_only_the_named_roles_build_a_tracker(options, builders):
    built = []
    for rank in jobs.each_rank():
        tracker(lambda rank=rank: built.append(rank), **options)
    assert built == builders


@pytest.mark.parametrize("variables", [{}, {"RANK": "0", "LOCAL_RANK": "3", "WORLD_SIZE": "1"}])
@pytest.mark.parametrize("per", ["job", "node", "role"])
@pytest.mark.parametrize("rank", [0, "last"])
def test_single_process_is_the_primary_of_everything(variables, per, rank):
    os.environ.update(variables)
    assert is_primary(rank, per=per) and tracker(lambda: True, rank=rank, per=per, roles=["trainer"])
    assert tracker(lambda: "real", rank=rank, per=per) == run_once(lambda: "real", rank=rank, per=per) == "real"


def test_all_four_work_without_torch():
    jobs.python("""
        import sys; sys.modules["torch"] = None
        from rankfilter import *
        assert is_primary() and primary_only(int)() == tracker(int) == run_once(int) == 0
    """)


def test_process_known_not_to_be_first_is_not_primary_and_a_doubt_is_said_once(capsys):
    os.environ["NODE_RANK"] = "1"
    assert (is_primary(), capsys.readouterr().err) == (False, "")
    set_identity(rank=3, role="critic")
    assert not is_primary(per="role") and not is_primary(per="role")
    [warning] = capsys.readouterr().err.splitlines()
    assert "state role_rank with rankfilter.set_identity" in warning


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_child_of_unknown_rank_is_refused_until_it_says_who_it_is(method):
    code = f"""
        import multiprocessing, rankfilter

        def child():
            for call in (rankfilter.tracker, rankfilter.run_once):
                try:
                    call(lambda: print("ran"))
                except RuntimeError as error:
                    print("set_identity" in str(error))
            rankfilter.set_identity(rank=0, world_size=2)
            rankfilter.tracker(lambda: print("built"))

        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=child).start()
    """
    assert jobs.python(code).stdout.split() == ["True", "True", "built"]


def test_primary_only_keeps_the_signature_and_handles_methods_and_coroutines():
    class Saver:
        @primary_only
        def method(self, step: int, *, name: str = "x") -> str:
            """Saves."""
            return f"{name}{step}"

        @primary_only
        @classmethod
        def of_class(cls):
            return cls

        @primary_only(per="node")
        @staticmethod
        def static():
            return "static"

        @primary_only
        async def later(self):
            return "later"

    def call_all(saver):
        return [saver.method(1), saver.of_class(), saver.static(), asyncio.run(saver.later())]

    assert str(inspect.signature(Saver().method)) == "(step: int, *, name: str = 'x') -> str"
    assert (Saver.method.__doc__, inspect.iscoroutinefunction(Saver.later)) == ("Saves.", True)
    assert call_all(Saver()) == ["x1", Saver, "static", "later"]
    set_identity(rank=1, local_rank=1)
    assert call_all(Saver()) == [None] * 4


@pytest.mark.slow
@pytest.mark.exhaustive
def test_type_checker_sees_through_them():
    api = pytest.importorskip("mypy.api")
    name = jobs.script("""
        from rankfilter import primary_only, run_once, tracker
        @primary_only
        def save(step: int) -> str: return ""
        @primary_only(rank="last")
        async def upload(step: int) -> str: return ""
        async def main() -> None:
            reveal_type((save(1), await upload(1), run_once(lambda: 1.0), tracker(bytes)))
            save("one")
    """)
    os.environ["MYPYPATH"] = str(jobs.ROOT)
    revealed, error, _ = api.run([name, "--follow-imports=silent"])[0].replace("builtins.", "").splitlines()
    assert "tuple[str | None, str | None, float, bytes]" in revealed
    assert 'incompatible type "str"; expected "int"' in error


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: is_primary("first"), "rank: cannot read 'first'"),
        (lambda: is_primary(-2), "rank: cannot read -2"),
        (lambda: primary_only(per="host"), "per: cannot read 'host'"),
        (lambda: primary_only(1), r"as in primary_only\(rank=1\)"),
        (lambda: tracker(object()), "is not a function; pass a function"),
        (lambda: tracker(int, rank=2), "there is no rank 2 among 2"),
        (lambda: run_once(1), "is not a function"),
        (lambda: run_once(int, timeout=0), "timeout: expected a number of seconds"),
        (lambda: run_once(int), "with several ranks it needs a process group"),
    ],
)
def test_misuse_gets_a_clear_error(quiet, call, complaint):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=complaint):
        call()
