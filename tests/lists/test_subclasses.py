"""A subclass with arithmetic of its own is refused, and a plain wrapper is not."""

import numpy as np
import pytest
import torch
import unyt

import collectives
from collectives import Mesh, UnsupportedError, dispatch

VALUES = np.array([[1.0, 2.0]])


class LogArray(np.ndarray):
    def __add__(self, other):
        return np.logaddexp(self, other)


class LogScalar(np.float64):
    def __add__(self, other):
        return np.logaddexp(self, other)


class LogTensor(torch.Tensor):
    def __add__(self, other):
        return torch.logaddexp(self, other)


class ScaledTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.add:
            raise ValueError("the scales differ")
        return super().__torch_function__(func, types, args, kwargs)


class OpaqueTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return NotImplemented  # even for its shape


class TaggedArray(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


class TaggedTensor(torch.Tensor):
    tag = None


class TaggedParameter(torch.nn.Parameter):
    tag = None


@pytest.mark.parametrize(
    "x",
    [
        unyt.unyt_array(VALUES, "km"),
        unyt.unyt_quantity(1.0, "km"),
        VALUES.view(LogArray),
        LogScalar(1),
        torch.tensor(VALUES).as_subclass(LogTensor),
        torch.tensor(VALUES).as_subclass(ScaledTensor),
    ],
    ids=lambda x: type(x).__name__,
)
def test_own_arithmetic_is_refused_everywhere(x):
    def refused(call):
        with pytest.raises(UnsupportedError, match=f"{type(x).__name__}, whose own arithmetic"):
            call()

    def run(world):
        refused(lambda: world.recv(1) if world.is_main else world.send(x, 0))
        refused(lambda: world.all_reduce(x if world.rank else VALUES))

    mesh = Mesh(1, ["numpy"])
    refused(lambda: dispatch.all_reduce([x, x]))
    refused(lambda: dispatch.all_gather([{"a": x}] * 2, stack=True))
    refused(lambda: dispatch.reduce([VALUES] * 2, out=x))
    refused(lambda: collectives.to_device(x, "numpy"))
    refused(lambda: collectives.distribute(x, mesh, "R"))
    refused(lambda: collectives.constant(x, collectives.ShardSpec((1, 2), "f64", mesh, "R")))
    collectives.launch(run, 2, transport="threads", timeout=30)


def test_a_subclass_is_refused_before_its_hooks_run():
    with pytest.raises(UnsupportedError, match="OpaqueTensor, whose own arithmetic"):
        dispatch.all_reduce([torch.ones(2).as_subclass(OpaqueTensor)] * 2)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_plain_wrappers_are_taken(tmp_path):
    VALUES.tofile(tmp_path / "values")
    wrappers = [
        np.memmap(tmp_path / "values", VALUES.dtype, shape=VALUES.shape),
        np.matrix(VALUES),
        VALUES.view(TaggedArray),
        torch.nn.Parameter(torch.tensor(VALUES)),
        torch.nn.Buffer(torch.tensor(VALUES)),
        TaggedParameter(torch.tensor(VALUES)),
        torch.tensor(VALUES).as_subclass(TaggedTensor),
    ]
    for x in wrappers:
        assert dispatch.reduce([x, x, x], "prod").tolist() == [[1, 8]]
    assert dispatch.reduce([type("Tagged", (np.float32,), {})(2), np.float32(3)]) == 5


def test_following_the_advice_gives_the_sum():
    lengths = [unyt.unyt_array([1.0], "km"), unyt.unyt_array([1.0], "m")]
    with pytest.raises(UnsupportedError, match=r"to one unit.*np\.asarray\(x\) of each"):
        dispatch.reduce(lengths)
    assert dispatch.reduce([np.asarray(x.to("m")) for x in lengths]) == [1001]

    leaf = torch.tensor(VALUES, requires_grad=True)
    scaled = leaf.as_subclass(ScaledTensor)
    with pytest.raises(UnsupportedError, match=r"\.as_subclass\(torch\.Tensor\) of each"):
        dispatch.reduce([scaled] * 2)
    total = dispatch.reduce([scaled.as_subclass(torch.Tensor)] * 2)
    total.sum().backward()
    assert (total.tolist(), leaf.grad.tolist()) == ([[2, 4]], [[2, 2]])
