"""Bad input gets a CollectiveError that names the member and the cause, with nothing written."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import sparse
from torch.fx.experimental.proxy_tensor import make_fx

import collectives
from collectives import CollectiveError, Dispatcher, MismatchError, dispatch

A = np.ones((2, 3), np.float32)
PAIR = [A, torch.ones(2, 3)]


def deleted():
    array = jnp.ones((2, 3))
    array.delete()
    return array


def freed():
    tensor = torch.ones(4, 3)[2:]
    tensor.untyped_storage().resize_(8)
    return tensor


UNUSABLE = {
    "sparse": lambda: torch.ones(2, 3).to_sparse(),
    "sparse_csr": lambda: torch.ones(2, 3).to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2, 3), 0.1, 0, torch.qint8),
    "meta": lambda: torch.ones(2, 3, device="meta"),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "MaskedTensor": lambda: torch.masked.masked_tensor(torch.ones(2, 3), torch.ones(2, 3) > 0),
    "not initialised": lambda: torch.nn.UninitializedParameter(),
    "freed": freed,
    "masked": lambda: np.ma.masked_array(A, A > 0),
    "dtype object": lambda: A.astype(object),
    "deleted": deleted,
    "BCOO": lambda: sparse.BCOO.fromdense(A),
    "type object": object,
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, dtype=torch.complex32),
        lambda: np.zeros(2, "M8[s]"),
        lambda: jax.random.key(0),
        str,
    ],
)
def test_members_that_can_only_be_moved(make):
    with pytest.raises(
        TypeError, match=r"be moved and gathered, but not reduced|cannot be reduced"
    ):
        dispatch.all_reduce([make(), make()])


@pytest.mark.parametrize("cause", UNUSABLE)
def test_members_that_cannot_be_read(cause):
    with warnings.catch_warnings(action="ignore"):
        bad = UNUSABLE[cause]()
    out = np.zeros_like(A)
    with pytest.raises(CollectiveError, match=f"^all_reduce: member 1: .*{cause}") as caught:
        dispatch.all_reduce([A, bad], out=[out, None])
    assert isinstance(caught.value, TypeError)
    assert not out.any()


@pytest.mark.parametrize(
    ("operation", "args", "options", "builtin", "message"),
    [
        ("all_reduce", [[]], {}, ValueError, "empty"),
        ("all_reduce", [A], {}, TypeError, "must come in a list.*ndarray"),
        ("all_reduce", [torch.ones(2)], {}, TypeError, "must come in a list.*Tensor"),
        ("all_reduce", [{"a": A}], {}, TypeError, "must come in a list.*dict"),
        ("all_reduce", [None], {}, TypeError, "must come in a list"),
        ("all_reduce", [[None, None]], {}, TypeError, "member 0 is text or None"),
        ("all_reduce", [[A, None]], {}, ValueError, "member 0 is a value, but member 1 is None"),
        ("all_reduce", [[[A], A]], {}, ValueError, "member 0 has a value at"),
        ("all_reduce", [[A, [A]]], {}, ValueError, "member 0 is a value, but member 1 is a list"),
        ("reduce", [PAIR], {"out": [A]}, TypeError, "out: it is a list, where one tensor belongs"),
        ("all_reduce", [PAIR], {"dtype": "f4,,"}, TypeError, "dtype f4,, is not"),
        ("all_reduce", [PAIR], {"dtype": PAIR[1][0]}, TypeError, r"dtype tensor\(\[1"),
        ("all_reduce", [PAIR, "median"], {}, ValueError, "'median'.*sum, prod"),
        ("all_reduce", [PAIR, ["sum"]], {}, ValueError, "op is"),
        ("all_reduce", [PAIR, "xor"], {}, TypeError, "'xor' is not defined for float32"),
        ("all_reduce", [PAIR, "any"], {}, TypeError, "'any' is not defined for float32"),
        ("all_reduce", [[A > 0], "sum"], {}, TypeError, "'any', 'all'.*cast"),
        ("all_reduce", [[A > 0], "mean"], {}, TypeError, "'mean' is not defined for bool"),
        ("all_reduce", [[A * 1j], "max"], {}, TypeError, "not defined for complex64"),
        ("all_reduce", [[A * 1j]], {"dtype": "float32"}, TypeError, "imaginary"),
        ("all_reduce", [PAIR], {"dtype": "float33"}, TypeError, "float33"),
        ("all_reduce", [PAIR], {"dtype": "float8_e3m4"}, TypeError, "member 1.*torch has no"),
        ("all_reduce", [PAIR], {"route": "fast"}, ValueError, "route is 'fast'"),
        ("reduce", [PAIR], {"root": 2}, IndexError, "root is 2.*0 to 1"),
        ("gather", [PAIR], {"root": -1}, ValueError, "root is -1"),
        ("reduce", [PAIR], {"root": 1.0}, TypeError, "root must be an integer"),
        ("all_gather", [PAIR, 2], {}, IndexError, "dim is 2.*-2 to 1"),
        ("all_gather", [PAIR, 3], {"stack": True}, IndexError, "dim is 3.*-3 to 2"),
        ("all_gather", [[np.int8(1)]], {}, ValueError, "0-d.*stack=True"),
        ("all_gather", [[np.ones([1] * 64)]], {"stack": True}, ValueError, "64 dims"),
        ("all_gather", [[torch.ones([1] * 65)]], {}, ValueError, "64 dims"),
        ("all_gather", [[A, A[:, :2]]], {}, ValueError, r"member 1.*\(2, 2\).*except along dim 0"),
        ("all_gather", [[A, A[:1]]], {"stack": True}, ValueError, r"member 1.*\(1, 3\)"),
        ("all_gather", [[A, A[0]], 1], {}, ValueError, r"member 1.*\(3,\)"),
        ("shift", [[A, A[:1]]], {}, ValueError, "member 1"),
        ("shift", [PAIR, "1"], {}, TypeError, "offset must be an integer"),
        ("reduce_scatter", [PAIR, "sum"], {}, TypeError, "dim must be an integer"),
        ("reduce_scatter", [PAIR], {"sizes": [2]}, ValueError, "1 entries for 2 members"),
        ("reduce_scatter", [PAIR], {"sizes": [2, 1]}, ValueError, "adds up to 3.*length 2"),
        ("reduce_scatter", [PAIR], {"sizes": [3, -1]}, ValueError, "negative"),
        ("reduce_scatter", [PAIR], {"sizes": [1.0, 1.0]}, TypeError, "integer"),
        ("reduce_scatter", [PAIR], {"sizes": 2}, TypeError, "must be a list"),
        ("all_to_all", [PAIR, 0, -3], {}, IndexError, "concat_dim is -3"),
        ("all_to_all", [PAIR], {"sizes": [1, 1]}, TypeError, r"sizes\[0\] must be a list"),
        ("all_to_all", [PAIR], {"sizes": [[1, 1]]}, ValueError, "1 rows for 2 members"),
        ("all_to_all", [PAIR, 0, 1], {"sizes": [[1, 1], [2, 0]]}, ValueError, "rows are equal"),
        ("broadcast", [A, []], {}, ValueError, "devices is empty"),
        ("broadcast", [A, "numpy"], {}, TypeError, "devices must be a list"),
        ("broadcast", [A, {"numpy", "jax"}], {}, TypeError, "devices must be a list"),
        ("broadcast", [A, ["array_api:torch"]], {}, ValueError, "names no array library"),
        ("broadcast", [A, ["cuda:0"]], {}, ValueError, "ambiguous.*'jax:cuda:0', 'torch:cuda:0'"),
        ("broadcast", [A, ["tensorflow"]], {}, ValueError, "names no backend.*'torch'"),
        ("broadcast", [A, ["jax:cpu:9"]], {}, ValueError, "no device.*'jax:cpu:3'"),
        ("broadcast", [A, ["torch:cuda:99"]], {}, ValueError, "no device.*'torch:cpu'"),
        ("broadcast", [A, [torch.device("cuda:99")]], {}, ValueError, "no device"),
        ("broadcast", [A, [0]], {}, TypeError, "0 is not a device"),
        ("scatter", [np.float32(1), ["numpy"]], {}, IndexError, "0-d"),
    ],
)
def test_bad_arguments(operation, args, options, builtin, message):
    for call in (
        getattr(dispatch, operation),
        lambda *a, **k: dispatch.explain(operation, *a, **k),
    ):
        with pytest.raises(CollectiveError, match=f"^{operation}: .*{message}") as caught:
            call(*args, **options)
        assert isinstance(caught.value, builtin)


@pytest.mark.parametrize("shapes", [[(3,), (5,)], [(2, 3), (3, 2)], [(1,), (3,)], [(), (1,)]])
def test_shapes_are_never_broadcast(shapes):
    with pytest.raises(MismatchError, match=r"member 1 \(torch:cpu\) has shape .* member 0"):
        dispatch.all_reduce([np.ones(shapes[0], "f4"), torch.ones(shapes[1])])


def test_dtypes_are_never_promoted():
    with pytest.raises(MismatchError) as caught:
        dispatch.all_reduce([torch.ones(2), jnp.ones(2), np.ones(2)])
    assert str(caught.value) == (
        "all_reduce: member 2 (numpy) is float64, but member 0 (torch:cpu) is float32. Members "
        'must share a dtype; cast one, or pass dtype="float32" to cast all. That changes any '
        "value that float32 cannot hold."
    )


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
def test_64_bit_data_is_never_narrowed_even_by_a_cached_plan(dtype):
    source = np.array([2**40 + 7], dtype)
    with jax.enable_x64(True):
        _, wide = dispatch.broadcast(source, ["numpy", "jax:cpu:0"])
        assert wide.tolist() == [2**40 + 7]
    with pytest.raises(CollectiveError, match=r"member 1: .*jax_enable_x64.*cast first"):
        dispatch.broadcast(source, ["numpy", "jax:cpu:0"])
    with pytest.raises(CollectiveError, match="jax_enable_x64"):
        collectives.empty(1, dtype, "jax:cpu:0")
    assert collectives.to_device(wide, "numpy").tolist() == [2**40 + 7]


def test_transforms_of_torch_func_are_refused():
    for transform in (torch.func.vmap, torch.func.grad):
        with pytest.raises(CollectiveError, match=r"member 0: .*torch\.func"):
            transform(lambda x: dispatch.reduce([x, x]).sum())(torch.ones(2, 3))


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("record", [torch.jit.trace, lambda function, x: make_fx(function)(x)])
def test_tracers_that_would_record_an_unfilled_result_are_refused(record, shape):
    x = torch.ones(shape)
    assert dispatch.reduce([x, x]).sum() == 2 * x.numel()
    refused = pytest.raises(CollectiveError, match=r"member 0: .*jit\.trace or make_fx")
    with warnings.catch_warnings(action="ignore"), refused:
        record(lambda x: dispatch.reduce([x, x]), x)


@pytest.mark.parametrize(("length", "parts"), [(3, 0), (-3, 2)])
def test_impossible_splits(length, parts):
    with pytest.raises(CollectiveError, match="cannot be split"):
        collectives.split_sizes(length, parts)


@pytest.mark.parametrize("engines", [[], "lax", [3]])
def test_bad_engine_lists(engines):
    with pytest.raises(CollectiveError, match="engines"):
        Dispatcher(engines=engines)


def test_explain_needs_an_operation():
    with pytest.raises(CollectiveError, match="'allreduce' is none of all_reduce"):
        dispatch.explain("allreduce", PAIR)


def test_errors_survive_pickling():
    copy = pickle.loads(pickle.dumps(collectives.PeerError("rank 2 died", [2])))
    assert (str(copy), copy.ranks) == ("rank 2 died", (2,))
