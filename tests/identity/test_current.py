import dataclasses
import os
import socket
from unittest import mock

import numpy
import pytest

from rankfilter import set_identity, whoami

import jobs


def test_identity_is_frozen_and_names_the_host():
    assert whoami().node == socket.gethostname()
    with pytest.raises(dataclasses.FrozenInstanceError):
        whoami().rank = 1


def test_every_way_to_change_a_variable_counts_at_once(monkeypatch):
    assert whoami().rank is None
    os.environ["RANK"] = "1"
    assert whoami().rank == 1
    os.environb[b"RANK"] = b"2"
    assert whoami().rank == 2
    with mock.patch.dict(os.environ, {"PMIX_RANK": "3"}, clear=True):
        assert whoami().rank == 3
    assert whoami().rank == 2
    os.environ.pop("RANK")
    assert whoami().rank is None
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"RANK": "4"})
        assert whoami().rank == 4
        os.environ["RANK"] = "5"
        assert whoami().rank == 5
    assert whoami().rank is None


def test_set_identity_beats_detection_adds_up_and_can_be_withdrawn():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", RANKFILTER_ROLE="launcher")
    set_identity(rank=numpy.int64(3), world_size=4)
    set_identity(role="actor", run_id=17)
    me = whoami()
    assert (me.rank, me.world_size, me.role, me.run_id, me.source) == (3, 4, "actor", "17", "set_identity")
    assert type(me.rank) is int
    assert me.local_rank is None  # The variables describe some other process.
    set_identity(rank=None, world_size=None)
    assert (whoami().rank, whoami().role) == (0, "actor")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"rank": -1}, "rank: expected a whole number"),
        ({"rank": "1"}, "rank: expected a whole number"),
        ({"rank": True}, "rank: expected a whole number"),
        ({"role": " "}, "role: expected some text"),
        ({"rank": 4, "world_size": 4}, "not below world_size"),
        ({"rank": 1, "size": 2}, "unknown field 'size'; use rank, local_rank"),
    ],
)
def test_set_identity_refuses_nonsense_and_changes_nothing(fields, complaint):
    before = whoami()
    with pytest.raises((TypeError, ValueError), match=complaint):
        set_identity(**fields)
    assert whoami() == before


def test_half_imported_torch_is_no_obstacle():
    jobs.python(
        """
        import sys, types, rankfilter
        sys.modules["torch.distributed.distributed_c10d"] = types.ModuleType("half")
        assert [rankfilter.whoami().rank for _ in range(2)] == [2, 2]
        """,
        env={"RANK": 2},
    )


@pytest.mark.torch
def test_process_group_is_remembered_and_is_not_kept_alive():
    jobs.python(
        """
        import gc, weakref, torch.distributed as dist
        from rankfilter import whoami
        assert whoami().rank is None
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        me, group = whoami(), weakref.ref(dist.group.WORLD)
        assert (me.rank, me.local_rank, me.world_size, me.source) == (0, None, 1, "process_group")
        dist.destroy_process_group()
        gc.collect()
        assert whoami() == me and group() is None
        """
    )


ENGINE = """
    import multiprocessing, os, rankfilter, subprocess, sys, torch.distributed as dist
    def engine():
        {}
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        me = rankfilter.whoami()
        print(me.rank, me.world_size, rankfilter.is_primary())
    if __name__ == "__main__":
        rankfilter.configure()
        {}
"""
IN_A_CHILD = "child = multiprocessing.get_context({!r}).Process(target=engine); child.start(), child.join()"
AS_RANK_0 = "os.environ.update(RANK='0', LOCAL_RANK='0', WORLD_SIZE='1')"


@pytest.mark.torch
@pytest.mark.parametrize("variables", ["", AS_RANK_0])
@pytest.mark.parametrize("start", ["engine()", IN_A_CHILD.format("fork"), IN_A_CHILD.format("spawn")])
@pytest.mark.exhaustive
def test_smaller_group_inside_a_job_changes_no_rank(variables, start):
    result = jobs.python(ENGINE.format(variables, start), env={"RANK": 3, "LOCAL_RANK": 3, "WORLD_SIZE": 4})
    assert result.stdout.splitlines()[-1] == "3 4 False"


@pytest.mark.torch
def test_group_as_large_as_the_job_beats_the_variables():
    code = """
        import rankfilter, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
        print(rankfilter.whoami().rank, rankfilter.whoami().source)
    """
    assert jobs.python(code, env={"RANK": 3, "WORLD_SIZE": 4}).stdout == "2 process_group\n"


# What rankfilter reads of JAX. The real initialize() sets the two numbers in this order, and shutdown() leaves them.
JAX = """
    import os, sys, types, rankfilter
    state = types.SimpleNamespace(process_id=0, num_processes=1)
    def import_jax():
        sys.modules["jax._src.distributed"] = module = types.ModuleType("distributed")
        rankfilter.whoami()
        module.global_state = state
    def initialize(process_id, num_processes):
        state.process_id = process_id
        assert (rankfilter.whoami().rank or 0) < (rankfilter.whoami().world_size or 1)
        state.num_processes = num_processes
    def say():
        me = rankfilter.whoami()
        print(me.rank, me.local_rank, me.world_size, me.source, rankfilter.is_primary())
"""


def test_jax_gives_the_rank_each_time_it_is_initialized():
    code = """
        import_jax(), say()
        initialize(0, 2), say()
        initialize(1, 2), say()
        initialize(3, 4), say()
        initialize(0, 1), say()
    """
    assert jobs.python(JAX, code).stdout.splitlines() == [
        "None None None None True",
        "0 None 2 jax.distributed True",
        "1 None 2 jax.distributed False",
        "3 None 4 jax.distributed False",
        "None None None None True",
    ]


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((3, 4), "3 1 4 jax.distributed False"),
        ((0, 4), "0 None 4 jax.distributed True"),
        ((0, 2), "3 1 4 RANK False"),
        ((0, 1), "3 1 4 RANK False"),
    ],
)
def test_jax_beats_the_variables_unless_its_group_is_smaller(numbers, expected):
    env = {"RANK": 3, "LOCAL_RANK": 1, "WORLD_SIZE": 4}
    assert jobs.python(JAX, f"import_jax(), initialize{numbers}, say()", env=env).stdout.strip() == expected


@pytest.mark.torch
def test_larger_of_the_two_groups_counts_and_torchs_if_they_are_equal():
    code = """
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        import_jax(), initialize(3, 4)
        for size in (1, 4):
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size), say()
            dist.destroy_process_group()
        say()
    """
    expected = ["3 None 4 jax.distributed False", *["0 None 4 process_group True"] * 2]
    assert jobs.python(JAX, code).stdout.splitlines() == expected


def test_process_that_joins_jax_is_a_rank_and_its_fork_is_a_child():
    code = """
        from rankfilter.process.lineage import is_child
        def in_a_fork(function):
            if not os.fork():
                function(), os._exit(0)
            os.wait()
        def tell():
            print(rankfilter.whoami().rank, is_child(rankfilter.whoami()), flush=True)
        import_jax()
        in_a_fork(lambda: (initialize(0, 2), tell(), in_a_fork(tell)))
    """
    assert jobs.python(JAX, code, env={"RANK": 0, "WORLD_SIZE": 1}).stdout.splitlines() == ["0 False", "0 True"]
