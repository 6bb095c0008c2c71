"""Views against NumPy's own, on whole and on sharded tensors."""

import copy
import json
import math
import random

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, MismatchError, OutOfRangeError, UnsupportedError
from collectives.sync import concat
from collectives.sync.manifest import Holdings
from collectives.sync.reads import check_reads, write_reads
from collectives.sync.results import Results, Views
from tests.sync.support import assert_same_bits, synced

BF16 = collectives.as_dtype("bfloat16")


def counting(shape, dtype="float32", first=0):
    return np.arange(first, first + math.prod(shape)).reshape(shape).astype(dtype)


def random_step(rng, shape):
    """A function of an array or a reference, and of the way to join such."""
    kind = rng.choice(["index", "index", "transpose", "reshape", "reshape", "concat"])
    if kind == "index":

        def entry(n):
            if n and rng.random() < 0.2:
                return rng.randrange(-n, n)
            ends = sorted(rng.randrange(n + 1) for _ in range(2))
            ends = [rng.choice([None, None, end]) for end in ends]
            step = rng.choice([None, None, 1, 2, 3, -1, -2])
            return slice(*ends[:: -1 if step and step < 0 else 1], step)

        index = [entry(n) for n in shape]
        at = rng.randrange(len(index) + 1)
        index[at : at + rng.randrange(2)] = [...]
        index.insert(rng.randrange(len(index) + 1), None) if rng.random() < 0.2 else None
        return lambda x, join: x[tuple(index)]
    if kind == "transpose":
        order = rng.sample(range(len(shape)), len(shape))
        return lambda x, join: x.transpose(order)
    if kind == "reshape" and (left := math.prod(shape)):
        lengths = []
        for _ in range(rng.randrange(3)):
            lengths.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= lengths[-1]
        return lambda x, join: x.reshape(*lengths, -1)
    if kind == "concat" and shape:
        dim = rng.randrange(len(shape))
        return lambda x, join: join([x, x[(slice(None),) * dim + (slice(None, None, -2),)]], dim)
    return lambda x, join: x.T


def random_case(seed):
    rng = random.Random(seed)
    whole = counting([rng.choice([1, 2, 4, 5, 6, 12]) for _ in range(rng.randint(1, 3))])
    mesh = collectives.Mesh((2, 3), ["numpy"] * 6)
    choices = ["R", *(f"S[{dim}]" for dim in range(whole.ndim))]
    state = collectives.distribute(whole, mesh, ", ".join(rng.choices(choices, k=2)))
    steps, expected = [], whole
    for _ in range(rng.randint(1, 6)):
        steps.append(random_step(rng, expected.shape))
        expected = np.asarray(steps[-1](expected, np.concatenate))

    def view(x):
        for step in steps:
            x = step(x, concat)
        return x

    return state, view, expected


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.soak)])
def test_random_views_of_random_shards(tmp_path, first):
    cases = [random_case(seed) for seed in range(first, first + (5000 if first else 300))]
    state = [x for x, _, _ in cases]
    found = synced(tmp_path, state, lambda src: [case[1](x) for case, x in zip(cases, src)])
    for tensor, (_, _, expected) in zip(found, cases, strict=True):
        assert_same_bits(tensor, expected)


def reads_of(states, views, turn=0):
    """What each rank is asked for, as it has checked that."""
    held = list(map(Holdings, states))
    results = Results(Views(views, [each.manifest for each in held]), None, None)
    sent = results.assign([False] * len(held), turn).sent
    return [check_reads(write_reads(reads), its.shards) for reads, its in zip(sent, held)]


def test_only_the_bytes_that_are_used_travel_and_in_the_narrower_dtype():
    state = {"wide": np.zeros((6, 8, 4), "float32"), "narrow": np.zeros(10, BF16), "idle": 1.0}

    def views(src):
        return src["wide"][2].T[:, ::2].astype(torch.bfloat16), src["narrow"][3:].astype("f64")

    (reads,) = reads_of([state], views)
    assert {read.dtype for read in reads} == {BF16}
    assert sum(read.nbytes for read in reads) == (4 * 4 + 7) * 2


def test_heads_that_are_split_and_swapped_stay_one_box():
    def views(src):
        return src[1].reshape(8, 2, 32, 576).transpose(0, 2, 1, 3).reshape(512, 576)[128:256]

    assert len(reads_of([np.zeros((2, 512, 576), "int8")], views)[0]) == 1


def test_replicas_share_the_load():
    state = [np.zeros(n, "int8") for n in (6 << 20, *[1000] * 30)]
    loads = [sum(read.nbytes for read in reads) for reads in reads_of([state] * 3, None)]
    assert loads == [(2 << 20) + 10_000] * 3
    firsts = [list(map(len, reads_of([state[1]] * 3, None, turn))) for turn in range(3)]
    assert firsts == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


CHAINS = [
    ("float32", "bfloat16"),
    ("float32", "float16", "float32"),
    ("float32", "float64", "bfloat16"),
    ("float32", "bfloat16", "float8_e4m3fn"),
    ("float32", "float8_e5m2"),
    ("bfloat16", "float16"),
    ("bfloat16", "float32", "bfloat16"),
    ("float64", "float32", "complex64"),
    ("float32", "int32"),
    ("int32", "bool", "float32"),
]


def test_casts_give_the_bits_of_torch(tmp_path):
    values = torch.randn(700, 900, generator=torch.Generator().manual_seed(0)) * 30
    state = [values.to(getattr(torch, chain[0])) for chain in CHAINS]

    def views(src, cast=lambda x, dtype: x.astype(dtype)):
        for x, chain in zip(src, CHAINS):
            for name in chain[1:]:
                x = cast(x, getattr(torch, name))
            yield x.T

    found = synced(tmp_path, state, lambda src: list(views(src)))
    for tensor, expected in zip(found, views(state, torch.Tensor.to), strict=True):
        assert_same_bits(tensor, collectives.to_device(expected, "numpy"))


@pytest.mark.parametrize(
    ("view", "kind", "text"),
    [
        (lambda x: x[[0, 1]], UnsupportedError, "cannot take the index"),
        (lambda x: x[np.array([0])], UnsupportedError, "cannot take the index"),
        (lambda x: x[True], UnsupportedError, "cannot take the index"),
        (lambda x: x[torch.tensor(True)], UnsupportedError, "cannot take the index"),
        (lambda x: x[::0], UnsupportedError, "cannot take the index"),
        (lambda x: x[4], OutOfRangeError, "no index 4"),
        (lambda x: x[0, 0, 0], OutOfRangeError, "cannot take the index"),
        (lambda x: x * 2, UnsupportedError, "no values"),
        (lambda x: np.ones(6) + x, UnsupportedError, "no values"),
        (lambda x: x.T if x[0, 0] == 0 else x, UnsupportedError, "no values"),
        (lambda x: x.T if "bias" in x else x, UnsupportedError, "no values"),
        (lambda x: x > 0, UnsupportedError, "no values"),
        (lambda x: torch.cat([x, x]), UnsupportedError, "no values"),
        (lambda x: torch.ones(6) * x, UnsupportedError, "no values"),
        (lambda x: jnp.concatenate([x, x]), UnsupportedError, "no values"),
        (np.asarray, UnsupportedError, "no values"),
        (lambda x: x.permute(1, 0), UnsupportedError, r"no \.permute"),
        (lambda x: x.reshape(5, -1), ArgumentError, "cannot be reshaped"),
        (lambda x: x.reshape(-4, -6), ArgumentError, "cannot be reshaped"),
        (lambda x: x.transpose(1, 1), ArgumentError, "every dim once"),
        (lambda x: x.astype("text"), UnsupportedError, "cannot be cast"),
        (lambda x: x.astype("complex64").astype("f32"), UnsupportedError, "imaginary"),
        (lambda x: x.astype("f16").astype("bf16").astype("int8"), UnsupportedError, "third"),
        (lambda x: concat([x, x.T]), MismatchError, "does not fit"),
        (lambda x: concat([x, x.astype("f16")]), MismatchError, "Cast one"),
        (lambda x: concat([x, x], 2), OutOfRangeError, "no dim 2"),
        (lambda x: concat([x, np.ones((4, 6))]), UnsupportedError, "takes one or more"),
    ],
)
def test_a_view_that_cannot_be_expressed_names_its_key(view, kind, text):
    with pytest.raises(kind, match=text) as caught:
        reads_of([{"mlp": {"up": counting((4, 6))}}], lambda src: view(src["mlp"]["up"]))
    assert "['mlp']['up']" in str(caught.value)


def test_a_view_of_too_many_boxes_is_refused(monkeypatch):
    monkeypatch.setattr("collectives.sync.references.MOST_BLOCKS", 50)
    with pytest.raises(UnsupportedError, match=r"\['w'\].*more than 50 strided boxes"):
        reads_of([{"w": counting((101, 103))}], lambda src: src["w"].reshape(103, 101))


def test_a_number_has_no_rows_to_loop_over():
    with pytest.raises(UnsupportedError, match=r"\['w'\].*has no dims"):
        reads_of([{"w": counting(())}], lambda src: list(iter(src["w"])))


def test_torchs_spelling_of_a_swap_warns():
    with pytest.warns(UserWarning, match=r"as in NumPy\. To swap, use \.T"):
        reads_of([counting((2, 2))], lambda src: src.transpose(0, 1))


def test_a_leaf_must_be_a_reference_of_this_call():
    assert reads_of([counting((2,))], copy.deepcopy) == reads_of([counting((2,))], None)
    kept = []
    reads_of([counting((2,))], lambda src: kept.append(src))
    for leaf in kept[0], np.ones(2):
        with pytest.raises(UnsupportedError, match=r"at \['w'\], views returned"):
            reads_of([counting((2,))], lambda src, leaf=leaf: {"w": leaf})


@pytest.mark.parametrize(
    "rows",
    [
        {"a": 1},
        [[1, [0, 0], [], "float32", False]],
        [[-1, [0, 0], [], "float32", False]],
        [[0, [4, 0], [], "float32", False]],
        [[0, [-1, 0], [], "float32", False]],
        [[0, [0], [], "float32", False]],
        [[0, [0, 0.0], [], "float32", False]],
        [[0, [0, 1], [[6, 1, 1]], "float32", False]],
        [[0, [3, 0], [[2, 0, -1]], "float32", False]],
        [[0, [0, 0], [[2, 2, 1]], "float32", False]],
        [[0, [0, 0], [[10**9, 0, 0]], "float32", False]],
        [[0, [0, 0], [[2, 0, 10**30]], "float32", False]],
        [[0, [0, 0], [[3, 0, 1], [3, 0, 1]], "float32", False]],
        [[0, [0, 0], [[0, 0, 1]], "float32", False]],
        [[0, [0, 0], [], "object", False]],
        [[0, [0, 0], [], "float32", True]],
        [[0, [0, 0], [], "float32"]],
    ],
    ids=json.dumps,
)
def test_the_publisher_refuses_unsound_reads(rows):
    shards = Holdings(counting((4, 6))).shards
    assert check_reads(b'[[0, [3, 0], [[6, 1, 1]], "float32", false]]', shards)
    with pytest.raises((ValueError, TypeError)):
        check_reads(json.dumps(rows).encode(), shards)


def test_every_way_to_round_to_bfloat16(tmp_path):
    """Each upper half, with the lower halves around a tie; in dense, strided and unaligned rows."""
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    values = ((np.arange(1 << 16, dtype="uint32")[:, None] << 16) + lower).view("float32")
    values = values.reshape(-1, 192)

    def views(src):
        parts = src, src[:, 1:], src[::-1, :67], src[:, ::2], src.reshape(4, -1, 192)[:, 1:, 1:]
        return [src[0, :1].astype("int8"), *(part.astype(BF16) for part in parts)]

    with np.errstate(all="ignore"):
        expected = views(values)
    for found, wanted in zip(synced(tmp_path, values, views), expected, strict=True):
        assert_same_bits(found, wanted)
