"""Containers that are registered with JAX, as Flax's and Equinox's are, or with optree."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import optree
import pytest
import torch

from collectives import ArgumentError, MismatchError, UnsupportedError, dispatch


@jax.tree_util.register_dataclass
@dataclass
class TrainState:
    step: int
    params: dict
    name: str = field(default="", metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Variable:
    """Its children have no keys."""

    def __init__(self, value):
        self.value = value

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@optree.dataclasses.dataclass(namespace="collectives")
class Moments:
    first: object


def state(value, name=""):
    return TrainState(value, {"w": Variable(jnp.full(2, value, "float32")), "b": None}, name)


def test_each_result_keeps_its_members_class_and_static_fields():
    for result, name in zip(dispatch.all_reduce([state(1, "a"), state(2, "b")], "mean"), "ab"):
        assert jax.tree.structure(result) == jax.tree.structure(state(0, name))
        assert (result.step, result.params["w"].value.tolist()) == (1.5, [1.5, 1.5])


def test_fields_match_the_keys_of_another_frameworks_dict():
    plain = {"params": {"b": None, "w": [torch.ones(2)]}, "step": 10}
    ours, theirs = dispatch.all_reduce([state(2), plain])
    assert (ours.step, theirs["params"]["w"][0].tolist()) == (12, [3, 3])
    del plain["step"]
    with pytest.raises(MismatchError, match=r"member 0 has a value at \['step'\]"):
        dispatch.all_reduce([state(2), plain])


def test_under_a_transformation():
    gradient = jax.grad(lambda v: dispatch.reduce([v, v], "prod").value)(Variable(3.0))
    assert gradient.value == 6


@pytest.mark.parametrize("kind", [Variable, Moments])
def test_in_place(kind):
    arrays = [np.ones(2), np.ones(2)]
    trees = list(map(kind, arrays))
    assert dispatch.all_reduce(trees, out=trees) is trees
    assert [array.tolist() for array in arrays] == [[2, 2]] * 2


def test_a_number_in_out_is_replaced_only_where_that_is_sure_to_show():
    assert dispatch.reduce([Moments({"n": 1})] * 2, out=(out := Moments({"n": 0}))) is out
    assert out.first == {"n": 2}
    with pytest.raises(UnsupportedError, match="number or text that no dict or list holds"):
        dispatch.reduce([Variable({"n": 1})] * 2, out=Variable({"n": 0}))


@pytest.mark.parametrize("kind", [Variable, Moments])
def test_one_that_contains_itself(kind):
    inner = []
    inner.append(kind(inner))
    with pytest.raises(ArgumentError, match="contains itself, so"):
        dispatch.all_reduce(inner)


def test_a_class_may_be_registered_after_it_was_refused():
    class Late(Variable): ...

    with pytest.raises(UnsupportedError, match=r"no backend takes the type .*Late"):
        dispatch.reduce([Late(1.0), Late(2.0)])
    jax.tree_util.register_pytree_node_class(Late)
    assert dispatch.reduce([Late(1.0), Late(2.0)]).value == 3.0
