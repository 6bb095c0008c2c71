"""Meshes, placements and specs print as text, and parse back equal."""

import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
from collectives import (
    ArgumentError,
    CollectiveError,
    Mesh,
    Partial,
    Placements,
    Replicate,
    Shard,
    ShardSpec,
    format_specs,
    parse_specs,
)
from tests.sharding import strategies
from tests.sharding.reference import on_ranks

# Text that has been stored must open in every later release, on any machine. Only add to it.
STORED = """\
trainer = Mesh(dp=2, tp=2; ranks=0*4; devices=jax:tpu:0, jax:tpu:1, jax:tpu:2, jax:tpu:3)
servers = Mesh(4; ranks=1..4; devices=torch:cuda:0*4)
wte.weight: bfloat16[5, 8] (S[0, sizes=(1, 4)], S[0, sizes=(0, 1, 2, 2)]) on trainer
"a scalar": int8[] (P[max], R) on trainer
bias: float32[7] (P) on servers
alone: bool[0, 2] (S[1]) on Mesh(1)"""
# Each with its dtype, axis names, ranks, devices, pending reduction, and every position's slices.
STORED_SPECS = {
    "float32[5] (S[0]) on Mesh(3)": (
        ("float32", None, None, None, set(), [[(0, 2)], [(2, 4)], [(4, 5)]])
    ),
    "int64[] (P) on Mesh(2; ranks=3, 1)": ("int64", None, (3, 1), None, {"sum"}, [[], []]),
    "bfloat16[5] (S[0], S[0]) on Mesh(dp=2, tp=2; ranks=4..7)": (
        *("bfloat16", ("dp", "tp"), (4, 5, 6, 7), None, set()),
        [[(0, 2)], [(2, 3)], [(3, 4)], [(4, 5)]],
    ),
    "uint8[6] (S[0], S[0, sizes=(1, 2)]) on Mesh(2, 2; ranks=0*3, 1)": (
        *("uint8", None, (0, 0, 0, 1), None, set()),
        [[(0, 1)], [(1, 3)], [(3, 4)], [(4, 6)]],
    ),
    "float8_e4m3fn[1, 3] (P[max], S[1, sizes=(0, 3)]) on Mesh(1, 2; devices=numpy, mlx:gpu:0)": (
        *("float8_e4m3fn", None, None, ("numpy", "mlx:gpu:0"), {"max"}),
        [[(0, 1), (0, 0)], [(0, 1), (0, 3)]],
    ),
    "BF16 (2,) [Shard(dim=-1), Partial('avg')] ON mesh[a=-1, b=2; ranks=0..1*2]  # typed": (
        *("bfloat16", ("a", "b"), (0, 1, 0, 1), None, {"mean"}),
        [[(0, 1)], [(0, 1)], [(1, 2)], [(1, 2)]],
    ),
}


@pytest.mark.parametrize(
    "text",
    [
        "S[0], R",
        "s[0],r",
        "S(0) R",
        "S0R",
        "Shard(0), Replicate()",
        "(Shard(dim=0), Replicate())",
        " [ shard[ 0 ] , replicated , ] # the weights",
        "Shard(0, sizes=None) R",
    ],
)
def test_the_parser_takes_what_people_type(text):
    assert Placements(text) == (Shard(0), Replicate())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("RR", [Replicate(), Replicate()]),
        ("PRP", [Partial(), Replicate(), Partial()]),
        ("P[max], P(avg)", [Partial("max"), Partial("mean")]),
        ("Partial(op='min') Partial() Partial(\"SUM\")", [Partial("min"), Partial(), Partial()]),
        ("S[-1, [3, 0]], Shard(1, sizes=(2,))", [Shard(-1, [3, 0]), Shard(1, [2])]),
        (["S[1]", Replicate()], [Shard(1), Replicate()]),
        (Shard(2), [Shard(2)]),
    ],
)
def test_other_placements(given, expected):
    assert Placements(given) == tuple(expected)


@pytest.mark.parametrize(
    ("parse", "before", "after", "complaint"),
    [
        (Placements, "S[0], ", "X", "expected R, S"),
        (Placements, "S[0", ")", "expected ']'"),
        (Placements, "R, S", "", "the dim that is split"),
        (Placements, "R,", ", R", "expected R, S"),
        (Placements, "R, ", "P[median]", "must be one of sum"),
        (Placements, "", "S[0, (1, -1)]", "negative"),
        (Placements, "S[", "__import__('os').getpid()]", "the dim that is split"),
        (Placements, "R", "]", "the end"),
        (Mesh.parse, "Mesh(dp", ")", "'='"),
        (Mesh.parse, "", "Mesh(2; ranks=0..2)", "does not fit 3 ranks"),
        (Mesh.parse, "Mesh(2; ranks=", "0..99999999999)", "positions"),
        (ShardSpec.parse, "", "float31[2] (R) on Mesh(2)", "dtype"),
        (ShardSpec.parse, "f32[2] ", "R on Mesh(2)", "brackets"),
        (parse_specs, "x: f32[2] (R) on ", "servers", "defined above"),
        (parse_specs, "a = Mesh(1) ", "a = Mesh(2)", "twice"),
    ],
)
def test_a_fault_is_pointed_at(parse, before, after, complaint):
    with pytest.raises(CollectiveError, match=complaint) as caught:
        parse(before + after)
    assert str(caught.value).endswith(f"\n  {before}{after}\n  {' ' * len(before)}^")


def test_a_fault_in_several_lines_names_its_line():
    with pytest.raises(
        ArgumentError, match=r"line 5, column 19:\n  bias: float32\[7\] \(Q\) on \w+\n"
    ):
        parse_specs(STORED.replace("(P)", "(Q)"))


@settings(max_examples=500)
@given(
    st.integers(0, len(STORED)),
    st.integers(0, 3),
    st.text('SRP019-*.,;:="\\ux#()[]\n ²٣', max_size=3),
)
def test_damaged_text_parses_or_gives_a_clear_error(at, removed, inserted):
    try:
        named = parse_specs(STORED[:at] + inserted + STORED[at + removed :])
    except CollectiveError as error:
        assert str(error).endswith("^")
    else:
        assert parse_specs(format_specs(named)) == named


@pytest.mark.parametrize(("text", "meaning"), STORED_SPECS.items())
def test_a_stored_spec_keeps_its_meaning(text, meaning):
    spec = ShardSpec.parse(text)
    mesh, positions = spec.mesh, range(spec.mesh.size)
    boxes = [[(part.start, part.stop) for part in spec.slices(i)] for i in positions]
    pending = {str(each.op) for each in spec.placements if isinstance(each, Partial)}
    assert (spec.dtype.name, mesh.names, mesh.ranks, mesh.devices, pending, boxes) == meaning


@pytest.mark.parametrize("op", ["mean", "prod", "min", "max", "any", "all", "and", "or", "xor"])
def test_the_stored_names_of_reductions(op):
    assert str(Placements(f"P[{op}]")) == f"P[{op}]"


def test_stored_text_opens_without_its_devices():
    named = parse_specs(STORED)
    assert format_specs(named) == STORED
    assert named["wte.weight"].mesh is named["trainer"]
    assert named["wte.weight"].shard_shape(2) == (2, 8)
    assert named["servers"].ranks == (1, 2, 3, 4)
    assert named["a scalar"].placements == (Partial("max"), Replicate())


@given(st.data(), strategies.shapes, strategies.mesh_shapes, st.text())
def test_everything_parses_back_equal(data, shape, mesh_shape, name):
    def lists(values):
        size = math.prod(mesh_shape)
        return data.draw(
            st.none() | st.lists(st.sampled_from(values), min_size=size, max_size=size)
        )

    names = data.draw(st.sampled_from([None, ("ranks", "mesh", "é_1")[: len(mesh_shape)]]))
    mesh = Mesh(mesh_shape, lists(["numpy", "Torch:CPU"]), names=names, ranks=lists([0, 1, 2, 7]))
    placements = Placements(data.draw(strategies.placements(shape, mesh_shape)))
    spec = ShardSpec(shape, "bf16", mesh, placements)
    assert Placements(str(placements)) == Placements(repr(placements)) == placements
    assert Mesh.parse(str(mesh)) == mesh
    assert ShardSpec.parse(str(spec)) == pickle.loads(pickle.dumps(spec)) == spec
    named = {f"{name}0": spec, name: mesh, f"{name}1": spec, f"{name}2": Mesh(1)}
    assert parse_specs(format_specs(named)) == named


def test_parsed_specs_are_ready_for_use_in_a_group():
    def run(world):
        spec = ShardSpec.parse("int8[3] (S[0]) on Mesh(tp=2; ranks=1, 0)", world)
        assert spec.mesh == Mesh(2, names="tp", group=world, ranks=[1, 0])
        return collectives.constant([1, 2, 3], spec).shards[0].tolist()

    assert on_ranks(run, 2) == [[3], [1, 2]]


def test_a_mesh_that_lists_nothing_takes_the_whole_group():
    def run(world):
        named = parse_specs("all = Mesh(dp=2, tp=-1) own = Mesh(1; devices=numpy)", world)
        return named["all"].subgroup("tp").ranks, named["own"].group

    assert on_ranks(run, 4)[3] == ((2, 3), None)


def test_equal_layouts_are_equal_specs():
    mesh = Mesh((2, 2))
    spelled = ShardSpec((5, 4), "f32", mesh, [Shard(-2, [3, 2]), Shard(0, [2, 1, 1, 1])])
    assert spelled == ShardSpec([5, 4], "float32", mesh, "S0 S0")
    assert spelled != ShardSpec([5, 4], "float32", Mesh((2, 2), names=("a", "b")), "S0 S0")


def test_the_table_shows_who_holds_which_slice():
    mesh = Mesh((1, 2), ["numpy", "torch:cpu"], names=("dp", "tp"), ranks=[4, 2])
    assert ShardSpec((5, 4), "f32", mesh, "R, S[0]").table().splitlines() == [
        "dp, tp  rank  device     holds       shape",
        "0, 0    4     numpy      [0:3, 0:4]  (3, 4)",
        "0, 1    2     torch:cpu  [3:5, 0:4]  (2, 4)",
    ]
    assert "a term of the max of [0:2]" in ShardSpec([2], "f32", mesh, "R, P[max]").table()
