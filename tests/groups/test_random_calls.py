"""Calls drawn at random, with every option at once, against the oracle. All ranks draw alike."""

import random

import numpy as np
import pytest

import collectives
from collectives.testing import oracle
from tests.groups.ranks import assert_same, values

FOLDS = ("all_reduce", "reduce", "reduce_scatter")
MOVES = ("all_gather", "gather", "all_to_all", "broadcast", "scatter", "shift")
DTYPES = ("float32", "bfloat16", "int8", "int32", "float16")


def cut(chance, length, parts):
    edges = sorted(chance.randint(0, length) for _ in range(parts - 1))
    return np.diff([0, *edges, length]).tolist()


def draw_options(chance, name, size, rows):
    """The arguments, as the oracle takes them. Each leaf has 2 dims or more, and `rows` first."""
    options, dims = {}, (0, 1, -1)
    if name in FOLDS:
        options["op"] = chance.choice(["sum", "sum", "max", "mean"])
    if name in ("reduce", "gather", "broadcast", "scatter"):
        options["root"] = chance.randrange(size)
    if name in ("reduce_scatter", "scatter", "all_gather", "gather"):
        options["dim"] = chance.choice(dims)
    if name in ("all_gather", "gather"):
        options["stack"] = chance.random() < 0.3
    if name in ("reduce_scatter", "scatter") and options["dim"] == 0 and chance.random() < 0.6:
        options["sizes"] = cut(chance, rows, size)
    if name == "all_to_all":
        options = {"split_dim": chance.choice(dims), "concat_dim": chance.choice(dims)}
        if chance.random() < 0.4:
            options = {"sizes": [cut(chance, rows, size) for _ in range(size)]}
    if name == "shift":
        options = {"offset": chance.randint(-size, size), "wrap": chance.random() < 0.7}
    return options


def draw_members(chance, name, options, size, rows):
    shape = [rows, *chance.choice([[1], [3], [0], [2, 5], [700], [4099], [3, 9001]])]
    dtype, xs = chance.choice(DTYPES), []
    ragged = "gather" in name and not options["stack"] and chance.random() < 0.5
    for _ in range(size):
        if ragged:
            shape[options["dim"]] = chance.randrange(5)
        xs.append(values(chance.getrandbits(32), tuple(shape), dtype))
    return xs


def expected_of(name, xs, options, rank):
    options = dict(options)
    root = options.pop("root", None)
    if name in ("broadcast", "scatter"):
        return getattr(oracle, name)(xs[root], xs, **options)[rank]
    result = getattr(oracle, name)(xs, **options)
    return result[rank] if root is None else result if rank == root else None


def laid_out(chance, array, device):
    """A copy, in some layout."""
    layout = chance.choice(["dense", "dense", "transposed", "gaps", "reversed"])
    if layout == "transposed":
        return collectives.to_device(array.swapaxes(0, 1), device).swapaxes(0, 1)
    if layout == "gaps":
        return collectives.to_device(array.repeat(2, 0), device)[::2]
    if layout == "reversed" and device == "numpy":
        return array[::-1].copy()[::-1]
    return collectives.to_device(array, device)


def random_call(world, seed):
    rank, size = world.rank, world.size
    chance, own = random.Random(seed), random.Random(f"{seed} on {rank}")
    name, rows = chance.choice(FOLDS + MOVES), chance.choice([1, 2, 7, 12])
    options = draw_options(chance, name, size, rows)
    keys = list("abcde"[: chance.choice([1, 1, 2, 5])])
    members = {key: draw_members(chance, name, options, size, rows) for key in keys}
    extra = {"deterministic": True} if name in FOLDS else {}
    if chance.random() < 0.15:
        extra["dtype"] = "float32"
    expected = {
        key: expected_of(name, [x.astype(extra.get("dtype", x.dtype)) for x in xs], options, rank)
        for key, xs in members.items()
    }
    if name == "all_to_all" and "sizes" in options:
        options["sizes"] = options["sizes"][rank]
    own.shuffle(keys)
    devices = {key: own.choice(["numpy", "torch:cpu"]) for key in keys}

    def packed(tree):
        return tree if len(keys) > 1 else tree["a"]

    for _ in range(3):  # in turn, some ranks repeat a signature while others do not
        x = {key: laid_out(own, members[key][rank], devices[key]) for key in keys}
        out = dict.fromkeys(keys)
        for key in keys if expected["a"] is not None and own.random() < 0.6 else ():
            fits = (expected[key].shape, expected[key].dtype) == (
                x[key].shape,
                members[key][0].dtype,
            )
            if fits and own.random() < 0.6:
                out[key] = x[key]
            elif own.random() < 0.9:
                out[key] = laid_out(own, np.zeros_like(expected[key]), devices[key])
        given = packed(out) if any(each is not None for each in out.values()) else None
        blocking = own.random() < 0.8
        result = getattr(world, name)(
            packed(x), **options, **extra, out=given, async_op=not blocking
        )
        result = result if blocking else result.result()
        if expected["a"] is None:
            assert result is None
            continue
        for key, leaf in (result if len(keys) > 1 else {"a": result}).items():
            assert_same(leaf, expected[key], devices[key])
            assert out[key] is None or leaf is out[key]
            if out[key] is not x[key]:
                assert_same(x[key], members[key][rank])


def random_calls(world, seeds):
    for seed in seeds:
        try:
            random_call(world, seed)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise


@pytest.mark.parametrize("size", [2, 3])
def test_random_calls(ranks, size):
    ranks(size).run(lambda world: random_calls(world, range(100 * size, 100 * size + 40)))
