"""Text as people and other systems write it, and text at the limits."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest

import collectives
from collectives import (
    ArgumentError,
    Mesh,
    Partial,
    Placements,
    Shard,
    ShardSpec,
    UnsupportedError,
    as_dtype,
    dispatch,
    format_specs,
    parse_specs,
)

LINES = ["m = Mesh(2) # two", "w: f32[4] (R) on m", "# the bias", "b: i32[2] (S[0]) on m", ""]
ENDS = ["\n", "\r", "\r\n", "\f", "\x85", "\u2028", "\u2029"]
MOST = 1 << 20


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ENDS)
def test_any_line_end_ends_a_comment(mark, end):
    assert format_specs(parse_specs(mark + end.join(LINES))).splitlines() == [
        "m = Mesh(2)",
        "w: float32[4] (R) on m",
        "b: int32[2] (S[0]) on m",
    ]


@pytest.mark.parametrize("end", ENDS)
def test_a_fault_names_its_line_whatever_ends_it(end):
    with pytest.raises(ArgumentError) as caught:
        parse_specs(end.join(LINES).replace("(R)", "(Q)"))
    assert str(caught.value).endswith(f"line 2, column 12:\n  w: f32[4] (Q) on m\n{' ' * 13}^")


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (Placements, "S[0,]", (Shard(0),)),
        (Placements, "\ufeffSHARD(DIM=1, SIZES=(1, 2,),),", (Shard(1, (1, 2)),)),
        (Placements, "S[0, sizes=None,] P[MAX,]", (Shard(0), Partial("max"))),
        (Mesh.parse, "\ufeffMESH(2,;)", Mesh(2)),
        (Mesh.parse, "Mesh(2; # who\r RANKS=3, 1,;)", Mesh(2, ranks=[3, 1])),
        (Mesh.parse, "Mesh(2; devices=A, b; ranks=1, 0)", Mesh(2, ["a", "b"], ranks=[1, 0])),
        (Mesh.parse, "Mesh(7; ranks=9, 8, 1..2, 5, 4*2)", Mesh(7, ranks=[9, 8, 1, 2, 5, 4, 4])),
    ],
)
def test_spellings(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((f"i{bits}", f"int{bits}") for bits in (16, 32, 64)),
        *((f"U{bits}", f"uint{bits}") for bits in (16, 32, 64)),
        *{"HALF": "float16", "Double": "float64", "F4": "float32", "UBYTE": "uint8"}.items(),
        *{"B": "uint8", "b": "int8", "F": "complex64", "f": "float32"}.items(),
    ],
)
def test_names_of_dtypes(name, meant):
    assert as_dtype(name) == ShardSpec.parse(f"{name}[4] (R) on Mesh(2)").dtype == meant


@pytest.mark.parametrize(
    ("name", "meant", "narrow"),
    [("i8", "int64", "int8"), ("U8", "uint64", "uint8"), ("f8", "float64", "float8_e4m3fn")],
)
def test_numpys_eight_means_bytes_and_warns(name, meant, narrow):
    with pytest.warns(UserWarning, match=f"Write {meant}, or {narrow} for 8 bits") as caught:
        assert parse_specs(f"w: {name}[4] (R) on Mesh(2)")["w"].dtype == meant
        assert dispatch.all_reduce([np.ones(1)], dtype=name)[0].dtype == meant
    assert {warning.filename for warning in caught} == {__file__}
    with warnings.catch_warnings(action="error"):
        assert [as_dtype(each).itemsize for each in (meant, narrow, np.dtype(meant))] == [8, 1, 8]


def test_a_file_is_read_as_the_error_says(tmp_path):
    (path := tmp_path / "specs").write_bytes("\r".join(LINES).encode("utf-8-sig"))
    for wrong in path, path.read_bytes():
        with pytest.raises(UnsupportedError, match=r"read_text\('utf-8'\)"):
            parse_specs(wrong)
    assert list(parse_specs(path.read_text("utf-8"))) == ["m", "w", "b"]


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: " " * 10_000_000, 0),
        (lambda: "#\n" * 1_000_000, 0),
        (lambda: '"' + "\\n" * 1_000_000 + '" = Mesh(1)', 1),
        (lambda: "".join(f"m{i} = Mesh(-1; ranks={i}..{i + 999_999})" for i in range(200)), 200),
        (lambda: "".join(f"m{i} = Mesh(-1; devices=a*{MOST})" for i in range(200)), 200),
        (lambda: "".join(f"w{i}: f32[{i}] (S0) on Mesh({MOST})" for i in range(200)), 200),
    ],
    ids=["spaces", "comments", "name", "ranks", "devices", "specs"],
)
def test_parsing_takes_memory_in_proportion_to_the_text(make, count):
    text = make()
    tracemalloc.start()
    try:
        assert len(parse_specs(text)) == count
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(text) + (2 << 20)


def test_large_meshes_and_long_lists_come_back_equal():
    ranks = np.random.default_rng(0).permutation(50_000).tolist()
    mesh = Mesh(-1, [f"torch:cuda:{rank % 8}" for rank in ranks], ranks=ranks)
    spec = ShardSpec([sum(ranks)], "f32", mesh, [Shard(0, ranks)])
    again = pickle.loads(pickle.dumps(spec))
    assert again == spec
    assert (again.mesh.ranks, again.mesh.devices) == (tuple(ranks), mesh.devices)
    assert Mesh.parse(f"Mesh(-1; ranks=1..{MOST})").ranks[-1] == MOST
    assert len(Mesh(50_000, ["numpy"] * 50_000).positions) == 50_000


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: parse_specs(" " * ((1 << 26) + 1)), "67,108,864"),
        (lambda: Mesh(MOST + 1), "1,048,576 positions"),
        (lambda: Mesh(-1, ranks=range(10**30)), "1,048,576 positions"),
        (lambda: Mesh.parse("Mesh(1024, 1024, 2)"), "1,048,576 positions"),
        (lambda: Mesh.parse(f"Mesh(-1; ranks=0*{MOST}, 1)"), "1,048,576 positions"),
        (lambda: Mesh.parse(f"Mesh(-1; devices=a*{10**17})"), "1,048,576 positions"),
        (lambda: Placements(f"S[0, ({'1,' * (MOST + 1)})]"), "1,048,576 sizes"),
        (lambda: Mesh((1,) * 70), "limit is 64"),
        (lambda: Mesh((10**18,) * 100_000), "limit is 64"),
        (lambda: Mesh.parse(f"Mesh({'9,' * MOST})"), "1,024 axes"),
        (lambda: Placements("R" * MOST), "1,024 placements"),
        (lambda: ShardSpec.parse(f"f32[{'9,' * MOST}] (R) on Mesh(1)"), "1,024 dims"),
        (lambda: ShardSpec((1,) * 1025, "f32", Mesh(1), "R"), "limit is 1,024"),
        (lambda: ShardSpec((1 << 61,), "f32", Mesh(1), "R"), r"limit is 2\*\*62 bytes"),
    ],
)
def test_a_refusal_states_the_limit(make, limit):
    with pytest.raises(ArgumentError, match=limit):
        make()


def test_stored_text_with_too_many_axes_opens_but_is_not_used():
    text = f"float32[2] ({', '.join('R' * 70)}) on Mesh({', '.join('1' * 70)}; devices=numpy)"
    spec = pickle.loads(pickle.dumps(ShardSpec.parse(text)))
    assert str(spec) == text
    for use in spec.table, spec.slices, spec.mesh.lines, lambda: collectives.constant(1, spec):
        with pytest.raises(ArgumentError, match="70 axes, but the limit is 64"):
            use()


def test_the_most_axes_work():
    mesh = Mesh((1,) * 63 + (2,), ["numpy"] * 2)
    assert collectives.distribute(np.arange(3), mesh, "R" * 63 + "S0").full().tolist() == [0, 1, 2]
