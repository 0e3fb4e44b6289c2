"""The profiler on a torch without its hooks. CI runs this on torch 2.1 too, which really lacks them."""

import pytest

import jobs


@pytest.mark.torch
def test_it_counts_by_group_and_hides_no_error_of_torchs_or_its_own():
    code = """
        import sys, torch, torch.distributed as dist
        from rankfilter import comms

        del torch._C._dispatch_keyset_full_after
        dist.init_process_group("gloo")
        rank, first_alone, x = dist.get_rank(), dist.new_group([0]), torch.ones(2)

        def error_of_a_bad_call():
            try:
                dist.all_reduce("no tensor")
            except Exception as error:
                return repr(error), error.__context__

        plain = error_of_a_bad_call()
        with comms.profile() as profiler:
            assert plain and error_of_a_bad_call() == plain
            dist.all_reduce(x, group=first_alone)  # On the other rank this does nothing.
            dist.all_reduce(x, async_op=True).wait()
            dist.all_gather(tensor=x, tensor_list=[torch.ones(2), torch.ones(2)])
            dist.recv(x, src=0) if rank else dist.send(x, 1)
            expected = {("all_reduce", 8, "0-1"), ("all_gather", 16, "0-1")}
            expected |= {("recv", 8, "0-1")} if rank else {("send", 8, "0-1"), ("all_reduce", 8, "0")}
            rows = profiler.summary()
            assert {(row.op, row.bytes, row.group) for row in rows} == expected, rows
            assert all(row.count == 1 and row.mean_ms > 0 for row in rows), rows

            # One rank fails before the call, and the other after it.
            module, name = ("endings", "by_wait") if rank else ("calls", "group_of")
            setattr(sys.modules["rankfilter.comms." + module], name, None)
            for _ in range(2):
                dist.all_reduce(x, async_op=True).wait()
            assert x.tolist() == [8, 8]
        dist.destroy_process_group()
    """
    console = jobs.run(*jobs.forked(2, jobs.script(code))).stderr
    assert console.count("this torch lacks the profiler's hooks") == 2
    assert console.count("profiler failed and is now off; the job goes on: TypeError") == 2
