"""Each form of each operation of torch.distributed, with the meaning that torch gives it."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from collectives_c10d.ranks import torch_distributed
from tests.groups.ranks import Ranks, error_of

SIZE = 3


@pytest.fixture(scope="module", params=["threads", "simulated", "shm"])
def on_ranks(request, tmp_path_factory):
    """Runs `fn(rank)` on three ranks."""

    def run(fn):
        path = str(tmp_path_factory.mktemp("c10d") / "store")

        def job(world):
            with torch_distributed(world, path):
                return fn(dist.get_rank())

        return ranks(SIZE).run(job)

    with Ranks(request.param) as ranks:
        yield run


def member(rank, *shape):
    shape = shape or (6, 2)
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape) + 100 * rank


def everyones(*shape):
    return [member(rank, *shape) for rank in range(SIZE)]


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def ways():
    """Blocking or not, on dense or strided tensors; thrice, so that calls are also replayed."""

    def polled(call, *args, **kwargs):
        work = call(*args, async_op=True, **kwargs)
        while not work.is_completed():
            pass

    def waited(call, *args, **kwargs):
        assert call(*args, async_op=True, **kwargs).wait()

    def strided(x):
        return torch.stack([x, x], -1)[..., 0]

    for run in (lambda call, *args, **kwargs: call(*args, **kwargs), waited, polled):
        yield from ((run, torch.clone), (run, strided))


def test_reductions_and_broadcast(on_ranks):
    def check(rank):
        total = sum(everyones())
        for run, laid in ways():
            run(dist.all_reduce, x := laid(member(rank)))
            same(x, total)
            run(dist.reduce, x := laid(member(rank)), 1, ReduceOp.AVG)
            same(x, total / SIZE if rank == 1 else member(rank))
            run(dist.broadcast, x := laid(member(rank)), 2)
            same(x, member(2))
            run(dist.reduce_scatter_single, out := laid(torch.zeros(2, 2)), laid(member(rank)))
            same(out, total.chunk(SIZE)[rank])
            parts = list(laid(member(rank)).split([1, 2, 3]))
            run(dist.reduce_scatter, out := laid(torch.zeros(rank + 1, 2)), parts)
            same(out, total.split([1, 2, 3])[rank])
            run(dist.barrier)

    on_ranks(check)


def test_gathers_and_scatters(on_ranks):
    def check(rank):
        for run, laid in ways():
            outs = [laid(torch.zeros(peer, 2)) for peer in range(SIZE)]
            run(dist.all_gather, outs, laid(member(rank, rank, 2)))
            same(outs, [member(peer, peer, 2) for peer in range(SIZE)])
            run(dist.all_gather_single, out := laid(torch.zeros(3, 6, 2)), laid(member(rank)))
            same(out, torch.stack(everyones()))
            outs = [laid(torch.zeros(6, 2)) for _ in range(SIZE * (rank == 1))]
            run(dist.gather, laid(member(rank)), outs, 1)
            same(outs, everyones() * (rank == 1))
            run(dist.scatter, out := laid(torch.zeros(6, 2)), everyones() * (rank == 2), 2)
            same(out, member(rank))

    on_ranks(check)


def test_all_to_all(on_ranks):
    def check(rank):
        uneven = [x.split([1, 2, 3])[rank] for x in everyones()]
        for run, laid in ways():
            run(dist.all_to_all_single, out := laid(torch.zeros(6, 2)), laid(member(rank)))
            same(out, torch.cat([x.chunk(SIZE)[rank] for x in everyones()]))
            out = laid(torch.zeros(SIZE * (rank + 1), 2))
            run(dist.all_to_all_single, out, laid(member(rank)), [rank + 1] * SIZE, [1, 2, 3])
            same(out, torch.cat(uneven))
            outs = [laid(torch.zeros(rank + 1, 2)) for _ in range(SIZE)]
            run(dist.all_to_all, outs, list(laid(member(rank)).split([1, 2, 3])))
            same(outs, uneven)

    on_ranks(check)


@pytest.mark.parametrize("length", [2, 200_000])
def test_an_input_may_be_its_part_of_the_output(on_ranks, length):
    def check(rank):
        whole = member(rank, SIZE, length)
        dist.all_gather_single(whole, whole[rank])
        same(whole, torch.stack([x[peer] for peer, x in enumerate(everyones(SIZE, length))]))
        whole = member(rank, SIZE, length)
        dist.reduce_scatter_single(whole[rank], whole)
        same(whole[rank], sum(everyones(SIZE, length))[rank])

    on_ranks(check)


def test_each_reduce_op(on_ranks):
    def check(rank):
        def reduced(values, op):
            dist.all_reduce(x := torch.tensor(values[rank]), op)
            return x.item()

        expected = {"SUM": 23, "PRODUCT": 360, "MIN": 5, "MAX": 12, "AVG": 7}
        for name, value in (expected | {"BAND": 4, "BOR": 15, "BXOR": 15}).items():
            assert reduced([5, 6, 12], getattr(ReduceOp, name)) == value, name
        assert reduced([True, False, True], ReduceOp.SUM) is True
        assert reduced([True, False, True], ReduceOp.PRODUCT) is False
        assert reduced([1j, 2j, 3 + 0j], ReduceOp.SUM) == 3 + 3j
        assert reduced([1.0, 2.0, 3.0], dist._make_nccl_premul_sum(0.5)) == 3

    on_ranks(check)


def test_shapes_may_differ_and_autograd_sees_nothing(on_ranks):
    def check(rank):
        x = torch.full((1,) * rank, 2.0, requires_grad=True)
        square = x * x
        dist.all_reduce(x)
        dist.broadcast(x, 0)
        square.backward()
        assert (x.item(), x.grad.item(), x.grad_fn) == (6, 12, None)

    on_ranks(check)


@pytest.mark.filterwarnings("ignore:.*will be deprecated")
def test_coalesced_forms(on_ranks):
    def check(rank):
        total = sum(everyones())
        dist.all_reduce_coalesced(xs := [member(rank), member(rank)[:, 0]])
        same(xs, [total, total[:, 0]])
        outs = [[torch.zeros(6, 2), torch.zeros(1)] for _ in range(SIZE)]
        dist.all_gather_coalesced(outs, [member(rank), member(rank, 1)], async_op=True).wait()
        same(outs, [[member(peer), member(peer, 1)] for peer in range(SIZE)])
        for device in None, torch.device("cpu"):
            gathered, parts = torch.zeros(2, 18, 2), torch.zeros(2, 2, 2)
            for call, outs in (
                (dist.all_gather_single, gathered),
                (dist.reduce_scatter_single, parts),
            ):
                with dist._coalescing_manager(device=device, async_ops=True) as calls:
                    call(outs[0], member(rank)), call(outs[1], -member(rank))
                calls.wait()
            same(list(gathered), [torch.cat(everyones()), -torch.cat(everyones())])
            same(list(parts), [total.chunk(SIZE)[rank], -total.chunk(SIZE)[rank]])

    on_ranks(check)


def test_objects(on_ranks):
    def check(rank):
        names = ["a" * 1000 * peer for peer in range(SIZE)]
        dist.all_gather_object(found := [None] * SIZE, names[rank])
        assert found == names
        dist.gather_object(names[rank], found := [None] * SIZE if rank == 1 else None, 1)
        assert found == (names if rank == 1 else None)
        dist.broadcast_object_list(found := [names[rank], {rank}], 2)
        assert found == [names[2], {2}]
        dist.scatter_object_list(found := [None], names if rank == 0 else None)
        assert found == [names[rank]]
        if rank == 0:
            dist.send_object_list(names, 2)
        elif rank == 2:
            assert dist.recv_object_list(found := [None] * SIZE, 0) == 0
            assert found == names

    on_ranks(check)


def test_functional_collectives(on_ranks):
    def check(rank):
        x, world, total = member(rank), dist.group.WORLD, sum(everyones())
        same(functional.all_reduce(x, "avg", world) + 0, total / SIZE)
        same(functional.broadcast(x, 1, world) + 0, member(1))
        same(functional.all_gather_single(x, 1, world) + 0, torch.cat(everyones(), 1))
        same(functional.reduce_scatter_single(x, "sum", 0, world) + 0, total.chunk(SIZE)[rank])
        swapped = torch.cat([its.chunk(SIZE)[rank] for its in everyones()])
        same(functional.all_to_all_single(x, None, None, world) + 0, swapped)
        same(functional.permute_tensor(x[:, 0], [1, 2, 0], world) + 0, member((rank - 1) % 3)[:, 0])
        same(
            [y + 0 for y in functional.all_reduce_coalesced([x, -x], "sum", world)], [total, -total]
        )
        dist.all_reduce(pending := functional.all_reduce(x, "sum", world))
        same(pending + 0, SIZE * total)
        same(x, member(rank))

    on_ranks(check)


@pytest.mark.parametrize("length", [2, 200_000])
def test_messages_are_posted_and_awaited_in_any_order(on_ranks, length):
    def check(rank):
        right, left = (rank + 1) % SIZE, (rank - 1) % SIZE
        outs = torch.zeros(length, 2).T
        works = [dist.isend(member(rank + tag, length), right, tag=tag) for tag in (0, 1)]
        works += [dist.irecv(outs[tag], left, tag=tag) for tag in (1, 0)]
        assert all(work.wait() for work in reversed(works))
        same(list(outs), [member(left + tag, length) for tag in (0, 1)])
        batch = [
            dist.P2POp(dist.isend, outs[0].clone(), left),
            dist.P2POp(dist.irecv, outs[1], right),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(batch))
        same(outs[1], member(rank, length))
        if rank:
            return dist.send(member(rank, length), 0)
        sources = [dist.recv(out) for out in outs]
        assert sorted(sources) == [1, 2]
        return same(list(outs), [member(source, length) for source in sources])

    on_ranks(check)


def test_new_groups_and_meshes(on_ranks):
    def check(rank):
        ends = dist.new_group([0, 2])
        alone = dist.new_group([rank], use_local_synchronization=True)
        dist.all_reduce(x := member(rank), group=alone)
        if rank != 1:
            dist.broadcast(x, 2, ends)
            assert (dist.get_rank(ends), ends.name()) == (rank // 2, "collectives")
            dist.destroy_process_group(ends)
        same(x, member(1 if rank == 1 else 2))
        mesh = dist.init_device_mesh("cpu", (1, SIZE), mesh_dim_names=("dp", "tp"))
        dist.all_reduce(x, group=mesh["tp"].get_group())
        same(x, member(1) + 2 * member(2))

    on_ranks(check)


def test_ranks_that_are_threads_share_no_plan_of_dtensors(on_ranks):
    def check(rank):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh, whole = dist.init_device_mesh("cpu", (SIZE,)), member(0, 7, 4)
        rows = distribute_tensor(whole, mesh, [Replicate()]).redistribute(mesh, [Shard(0)])
        same(rows.to_local(), whole.chunk(SIZE)[rank])
        same((rows.redistribute(mesh, [Shard(1)]) * 2).full_tensor(), 2 * whole)

    on_ranks(check)


def test_the_short_forms_of_a_groups_methods(on_ranks):
    def check(rank):
        group = dist.group.WORLD
        group.allreduce(x := member(rank), ReduceOp.MAX).wait()
        same(x, member(2))
        group.broadcast(x := member(rank), root=1).wait()
        same(x, member(1))
        same(group.allgather([x * 0 for x in everyones()], member(rank)).result(), everyones())
        group.barrier().wait()

    on_ranks(check)


def test_calls_in_callbacks_keep_one_order_on_all_ranks(on_ranks):
    def check(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        xs = [torch.tensor([float(step)]) for step in range(30)]
        futures = [dist.all_reduce(x, async_op=True).get_future().then(again) for x in xs]
        assert [future.wait().item() for future in futures] == [9 * step for step in range(30)]

    on_ranks(check)


def test_callbacks_pair_alike_whenever_they_are_added(on_ranks):
    def check(rank):
        works = [dist.all_reduce(torch.ones(100_000), async_op=True) for _ in range(3)]
        if rank:
            works[-1].wait()
        xs = [torch.tensor(10**k) for k in range(2)]

        def then(k):
            return works[k].get_future().then(lambda _: (dist.all_reduce(xs[k]), works[2].wait()))

        torch.futures.wait_all([then(0), then(1)])
        assert [x.item() for x in xs] == [3, 30]

    on_ranks(check)


def test_outputs_are_written_even_if_nobody_waits(on_ranks):
    def check(rank):
        for _ in range(20):
            outs, x = [torch.zeros(6, 2) for _ in range(SIZE)], member(rank)
            dist.all_gather(outs, member(rank), async_op=True)
            work = dist.all_reduce(x.T, async_op=True)
            dist.all_reduce(x)
            same(outs, everyones())
            work.wait()
            same(x, SIZE * sum(everyones()))

    on_ranks(check)


def test_a_tensor_from_inference_mode_is_reduced_outside_it(on_ranks):
    def check(rank):
        with torch.inference_mode():
            x = member(rank)
        dist.all_reduce(x[1:]), dist.all_reduce(x[0], async_op=True).wait(), dist.broadcast(x.T, 0)
        same(x, sum(everyones()))

    on_ranks(check)


def test_a_mismatch_is_torchs_error_with_our_message(on_ranks):
    def check(rank):
        x, words = torch.ones(3 if rank == 1 else 2), "MismatchError: all_reduce: .*rank 1"
        work = dist.all_reduce(x, async_op=True)
        for call in (work.wait, lambda: dist.all_reduce(x)):
            with pytest.raises(dist.DistBackendError, match=words):
                call()
        assert work.is_completed() and not work.is_success()
        with pytest.raises(RuntimeError, match=words):
            work.get_future().wait()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        with pytest.raises(RuntimeError, match=r"MismatchError.*barrier"):
            dist.barrier() if rank == 1 else model(x).sum().backward()

    on_ranks(check)


def test_outputs_of_the_wrong_sizes_are_refused(on_ranks):
    def check(rank):
        outs = [torch.zeros(length) for length in (3, 2, 1)]
        calls = {
            "the outputs expect": lambda: dist.all_gather(outs, torch.ones(rank + 1)),
            "the list has 2 tensors": lambda: dist.all_gather(outs[:2], torch.ones(1)),
            "cannot be split": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)),
            "out": lambda: dist.all_gather_single(torch.ones(4), torch.ones(1)),
            "sparse": lambda: dist.broadcast(torch.ones(2).to_sparse(), 0),
        }
        for words, call in calls.items():
            assert words in str(error_of(call, dist.DistBackendError))
        assert not any(out.any() for out in outs)

    on_ranks(check)


def test_no_method_of_torchs_group_is_left_to_do_nothing():
    from collectives_c10d.process_group import ProcessGroup

    moves = re.compile("^_?(all|reduce|gather|scatter|broadcast|.*barrier|send|recv)")
    names = list(filter(moves.match, dir(dist.ProcessGroup)))
    assert len(names) > 20
    assert [name for name in names if not inspect.isfunction(getattr(ProcessGroup, name))] == []
