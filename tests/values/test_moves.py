"""What a move carries: text, dataclasses, keys, and arrays of any dtype, bit for bit."""

import sys
from collections import OrderedDict
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, MismatchError, UnsupportedError, dispatch
from tests.support.scripts import run_python
from tests.values.carrying import arrivals, content, on_ranks


@dataclass
class Prediction:
    text: str
    scores: torch.Tensor
    extra: dict = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Frozen:
    name: bytes
    inner: Prediction | None


class Pair(NamedTuple):
    left: object
    right: object


def raw(dtype, *shape):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, bytearray(i % 7 for i in range(count)))


def torch_bits(dtype):
    return torch.arange(3, 11, dtype=torch.uint8).reshape(2, 4).view(dtype)


VALUES = {
    "none": lambda: None,
    "text": lambda: "naïve \0 \udc80 🙂",
    "bytes": lambda: bytes(range(256)) * 300,
    "mixed": lambda: {"run": "a", "raw": b"\xff", "w": torch.ones(1), "no": None, "n": [1, 2.5]},
    "empty": lambda: {"text": "", "bytes": b"", "list": [], "dict": {}},
    "dataclass": lambda: [Prediction("a", torch.ones(2), {"k": 1}), Frozen(b"", None)],
    "nested": lambda: Pair(Frozen(b"x", Prediction("b", torch.zeros(()))), OrderedDict(z=1, a="")),
    "key": lambda: jax.random.key(3),
    "keys": lambda: {"a": jax.random.split(jax.random.key(1, impl="rbg"), (2, 3)), "b": "b"},
    "int4": lambda: [jnp.array([1, -8, 7], jnp.int4), np.array([0.5, -6], ml_dtypes.float4_e2m1fn)],
    "float4 pairs": lambda: torch_bits(torch.float4_e2m1fn_x2),
    "complex32": lambda: {"z": torch_bits(torch.complex32).T, "b": torch_bits(torch.bits16)},
    "strings": lambda: [np.array(["a", "bcdef"]), np.array([b"abc"])],
    "times": lambda: np.array(["2020-01-01", "NaT"], "M8[ms]"),
    "records": lambda: raw([("a", "u1"), ("b", "f4", (2,)), ("c", [("d", "i2")])], 5, 2)[
        ::2
    ].copy(),
    "large and odd": lambda: {"a": raw("V3", 70_001), "b": raw("U5", 40, 999).T, "c": raw("g", 2)},
}


@pytest.mark.parametrize("name", VALUES)
def test_every_move_carries(name):
    value = VALUES[name]()
    assert [content(each) for each in arrivals(value)] == [content(value)] * 14
    assert content(dispatch.shift([value, value])[1]) == content(value)


def test_they_cross_between_processes():
    values = {name: VALUES[name] for name in ("text", "bytes", "float4 pairs", "large and odd")}

    def check(world):
        sent = {name: make() for name, make in values.items()}
        got = world.broadcast(sent if world.is_main else None, device="sender")
        return content([got, *world.all_gather_object(sent)]) == content([sent] * 3)

    assert collectives.launch(check, 2, "shm", timeout=60) == [True] * 2


@pytest.mark.parametrize("name", ["key", "float4 pairs", "int4"])
def test_a_dtype_of_one_framework_survives_a_stay_in_numpy(name):
    value = VALUES[name]()
    value = value[0] if name == "int4" else value
    back = collectives.to_device(
        collectives.to_device(value, "numpy"), collectives.device_of(value)
    )
    assert content(back) == content(value)
    with pytest.raises(UnsupportedError, match="has no"):
        collectives.to_device(value, "jax:cpu" if name == "float4 pairs" else "torch:cpu")


def test_narrow_dtypes_are_gathered_and_cast_but_not_reduced():
    members = [jnp.array(row, jnp.int4) for row in ([1, -1], [7, -7])]
    whole = content(jnp.array([1, -1, 7, -7], jnp.int4))
    assert content(dispatch.gather(members)) == whole
    assert content(on_ranks(lambda w: w.all_gather(members[w.rank]))[1]) == whole
    assert dispatch.reduce(members, dtype="int8").tolist() == [8, -8]
    with pytest.raises(UnsupportedError, match="int4 can be moved and gathered, but not reduced"):
        dispatch.reduce(members)


def test_ranks_hold_different_numbers_of_objects():
    def held(rank):
        return [Prediction(f"{rank}.{i}", torch.arange(i + rank)) for i in range(rank)]

    for lists in on_ranks(lambda world: world.all_gather_object(held(world.rank)), 3):
        assert content(lists) == content([held(rank) for rank in range(3)])


def test_objects_land_on_a_named_device():
    def gather(world):
        return world.all_gather_object([torch.ones(1), jnp.ones(1)][world.rank], device="numpy")

    assert content(on_ranks(gather)[0]) == content([np.ones(1, "f4")] * 2)


def test_a_class_is_made_without_running_its_code():
    made = []

    @dataclass
    class Local:
        a: int
        twice: InitVar[int] = 0

        def __post_init__(self, twice):
            made.append(self)
            self.twice = 2 * self.a

    for arrived in arrivals(Local(4)):
        assert (type(arrived), vars(arrived)) == (Local, {"a": 4, "twice": 8})
    assert len(made) == 1


def test_ranks_that_each_define_a_class_get_their_own():
    def gather(world):
        @dataclass
        class Local:
            name: str

        return world.all_gather_object(Local(np.array(["a", ""])[world.rank])) == [
            Local("a"),
            Local(""),
        ]

    assert on_ranks(gather) == [True] * 2


def test_a_list_carries_functions():
    assert dispatch.shift([{"f": min}, {"f": max}]) == [{"f": max}, {"f": min}]


def test_a_peer_makes_a_rank_import_nothing(tmp_path):
    (tmp_path / "theirs.py").write_text("from dataclasses import *\n@dataclass\nclass C:\n  a: str")
    run_python(f"""
        import importlib.util, sys
        import collectives
        sys.path.append({str(tmp_path)!r})

        def talk(world):
            if world.is_main:
                import theirs, torch
                for value in [*[theirs.C("x")] * 3, torch.ones(1)]:
                    world.send(value, 1)
                return
            assert world.recv(0) == {{"a": "x"}} and "theirs" not in sys.modules
            spec = importlib.util.find_spec("theirs")
            theirs = sys.modules["theirs"] = importlib.util.module_from_spec(spec)
            importlib.util.LazyLoader(spec.loader).exec_module(theirs)
            assert world.recv(0) == {{"a": "x"}} and theirs.C  # which loads it
            assert world.recv(0) == theirs.C("x")
            try:
                world.recv(0, device="sender")
            except collectives.UnsupportedError as error:
                assert "Import it first" in str(error) and "torch" not in sys.modules
                import torch
                assert world.recv(0, device="sender").equal(torch.ones(1))
                return "refused"

        assert collectives.launch(talk, 2, "shm", timeout=60)[1] == "refused"
    """)
    assert "theirs" not in sys.modules


def test_a_function_stays_if_the_receiver_holds_one():
    def talk(world):
        own = {"w": np.float32([world.rank]), "act": [abs, max][world.rank]}
        with pytest.raises(UnsupportedError, match=r"x at \['act'\] is a function"):
            world.broadcast(own if world.is_main else None)
        return world.broadcast(own)

    assert on_ranks(talk) == [{"w": [0], "act": abs}, {"w": [0], "act": max}]


def test_text_is_replaced_in_out():
    def talk(world):
        value = Prediction("ab"[world.rank], torch.tensor([world.rank]), {"k": [str(world.rank)]})
        assert world.broadcast(value, 1, out=value) is value
        return content(value)

    assert on_ranks(talk) == [content(Prediction("b", torch.tensor([1]), {"k": ["1"]}))] * 2


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w: w.all_gather_object(object() if w.rank else 1), UnsupportedError, "no backend"),
        (lambda w: w.all_gather_object(np.array([{}])), UnsupportedError, "no fixed item size"),
        (lambda w: w.all_gather_object(b"x" * (50 << 20)), ArgumentError, "64 MiB"),
        (lambda w: w.scatter_object([1, 2, 3]), ArgumentError, "3 entries"),
        (lambda w: w.scatter_object(None), ArgumentError, "no list"),
        (lambda w: w.broadcast(None if w.rank else np.ones(1), 1), ArgumentError, "as root"),
        (lambda w: w.all_gather("a"), UnsupportedError, "all_gather_object"),
        (lambda w: w.scatter([1, 2]), ArgumentError, "scatter_object"),
        (lambda w: w.scatter(["a", "b"]), UnsupportedError, "scatter_object"),
        (lambda w: w.scatter([np.ones(2)] * 2, sizes=[1, 2]), ArgumentError, "scatter_object"),
        (
            lambda w: w.scatter(None if w.rank else [np.ones(2)] * 2, out=np.ones(2)),
            MismatchError,
            "scatter_object",
        ),
        (
            lambda w: w.all_gather(np.ones(1, "u1")) if w.rank else w.all_gather_object(1),
            MismatchError,
            "rank 0 called all_gather_object, but rank 1 called all_gather",
        ),
        (lambda w: w.scatter() if w.rank else w.scatter_object([1, 2]), MismatchError, "_object"),
        (lambda w: w.broadcast({"step": 5} if w.rank else None), ArgumentError, "as root"),
        (
            lambda w: w.all_gather_object(np.zeros(2, "i4,f8")[["f1", "f0"]]),
            UnsupportedError,
            "tobytes",
        ),
    ],
)
def test_all_ranks_hear_of_a_refusal_and_go_on(call, error, words):
    def attempt(world):
        with pytest.raises(error, match=words):
            call(world)
        return world.all_gather_object(world.rank)

    assert on_ranks(attempt) == [[0, 1]] * 2


def test_nesting_has_a_limit():
    def nested(depth):
        return [nested(depth - 1)] if depth else "x"

    assert arrivals(nested(100)) == [nested(100)] * 14
    with pytest.raises(ArgumentError, match="more than 100 deep"):
        on_ranks(lambda world: world.all_gather_object(nested(101)), 1)
