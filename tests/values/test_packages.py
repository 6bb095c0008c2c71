"""The containers of real training code."""

from collections import UserList

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

from collectives import UnsupportedError, dispatch
from tests.values.carrying import arrivals, content, on_ranks


def everywhere(operation, members, *args, **kwargs):
    """The results on a list, and then those on ranks."""
    work = lambda world: getattr(world, operation)(members[world.rank], *args, **kwargs)  # noqa: E731
    return getattr(dispatch, operation)(members, *args, **kwargs) + on_ranks(work, len(members))


def trainer(steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.named_parameters())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    milestones = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step(), plateau.step(1.0), milestones.step()
    return optimizer, plateau, milestones


def test_the_states_of_an_optimizer_and_its_schedulers_load_on_the_receiver():
    states = [part.state_dict() for part in trainer(steps=2)]
    for arrived in arrivals(states):
        parts = trainer(steps=0)
        for part, state in zip(parts, arrived):
            part.load_state_dict(state)
        assert content([part.state_dict() for part in parts[:2]]) == content(states[:2])
        assert parts[2].state_dict() == states[2]


def test_hugging_face_batches_and_outputs():
    batches = [BatchEncoding({"input_ids": torch.full((1, n), n)}) for n in (1, 2)]
    for batch in everywhere("all_gather", batches, pad=0):
        assert type(batch) is BatchEncoding and batch.input_ids.tolist() == [[1, 0], [2, 2]]
    outputs = [CausalLMOutput(logits=torch.full((1, 2), i)) for i in range(2)]
    for output in everywhere("all_gather", outputs):
        assert type(output) is CausalLMOutput and output.loss is None
        assert output.logits.tolist() == output[0].tolist() == [[0, 0], [1, 1]]
    for output in arrivals(outputs[1]):
        assert type(output) is CausalLMOutput and output.logits.tolist() == [[1, 1]]


@tensorclass
class Rollout:
    obs: torch.Tensor
    task: str


def batch(length):
    inner = TensorDict({"done": torch.ones(length, 4)}, [length, 4])
    return TensorDict({"obs": torch.ones(length, 2), "next": inner, "task": "t"}, [length])


@pytest.mark.parametrize(
    ("operation", "lengths", "options", "batch_size"),
    [
        ("all_gather", (1, 2), {}, [3]),
        ("all_reduce", (3, 3), {}, [3]),
        ("all_to_all", (2, 2), {}, [2]),
    ],
)
def test_a_tensordict_keeps_its_class_and_gets_its_batch_size(
    operation, lengths, options, batch_size
):
    members = list(map(batch, lengths))
    members = [each.exclude("task") for each in members] if operation == "all_to_all" else members
    for result in everywhere(operation, members, **options):
        assert type(result) is TensorDict and list(result.batch_size) == batch_size
        assert list(result["next"].batch_size) == [*batch_size, 4]
        assert result["obs"].unique().tolist() == [2 if operation == "all_reduce" else 1]


def test_a_tensorclass():
    members = [Rollout(torch.ones(n, 2), "t", batch_size=[n]) for n in (1, 2)]
    for result in everywhere("all_gather", members):
        assert (type(result), result.task, result.shape) == (Rollout, "t", (3,))
    for arrived in arrivals(members[1]):
        obs = arrived["obs"] if type(arrived) is dict else arrived.obs
        assert obs.tolist() == [[1, 1]] * 2


class Net(nnx.Module):
    def __init__(self, seed):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))

    def __call__(self):
        return self.dropout(self.linear(jnp.ones((8, 2))))


def test_flax_state_with_dropout():
    def work(world):
        net = Net(world.rank)
        nnx.update(net, world.broadcast(nnx.state(net)))
        nnx.update(net, world.all_reduce(nnx.state(net), "mean"))
        return net().tolist()

    assert on_ranks(work) == [Net(0)().tolist()] * 2


def test_the_mean_of_equinox_modules_keeps_their_activation():
    models = [eqx.nn.MLP(2, 1, 3, 1, jnp.tanh, key=jax.random.key(i)) for i in range(2)]
    expected = (models[0].layers[0].weight + models[1].layers[0].weight) / 2
    for mean in everywhere("all_reduce", models, "mean"):
        assert mean.activation is jnp.tanh and mean(jnp.ones(2)).shape == (1,)
        np.testing.assert_array_equal(mean.layers[0].weight, expected)
    copy = on_ranks(lambda world: world.broadcast(models[world.rank]))[1]
    assert eqx.tree_equal(copy, models[0])


def test_optax_state():
    params, optimizer = {"w": jnp.ones(2)}, optax.chain(optax.add_noise(1, 1, 0), optax.adamw(0.1))
    state = optimizer.update(params, optimizer.init(params), params)[1]
    for arrived in arrivals(state) + everywhere("all_reduce", [state] * 2, "mean"):
        assert content(arrived) == content(state)


def test_gradients_of_integers_are_passed_over_also_under_jit():
    def gradient(world, params):
        grads = jax.grad(lambda p: (p["w"] * p["n"]).sum(), allow_int=True)(params)
        return world.all_reduce({"grads": grads, "name": "g"})["grads"]

    def work(world):
        params = {"w": jnp.ones(2), "n": jnp.int32(world.rank + 1)}
        return gradient(world, params), jax.jit(lambda p: gradient(world, p))(params)

    for grads in on_ranks(work)[0]:
        assert grads["w"].tolist() == [3, 3] and grads["n"].dtype == jax.dtypes.float0


def test_sequences_go_by_their_protocol():
    class Losses(list): ...

    for kind in Losses, UserList, torch.Size:
        for result in everywhere("all_reduce", [kind([1, 2])] * 2):
            assert (type(result), list(result)) == (kind, [2, 4])


def test_a_constructor_never_changes_the_values():
    class Scaled(dict):
        def __init__(self, items):
            super().__init__({key: value / 2 for key, value in items.items()})

    class Star(tuple):
        def __new__(cls, *items):
            return super().__new__(cls, items)

    class Tagged(dict):
        tag = "default"

    tagged = Tagged(a=1)
    tagged.tag = "own"
    scaled, star, kept = dispatch.reduce([[Scaled({"a": 2}), Star(1.5), tagged]] * 2)
    assert (scaled, star, kept, kept.tag) == ({"a": 2}, (3,), {"a": 2}, "own")


def test_tensordicts_that_need_converting():
    lazy = lazy_stack([TensorDict({"x": torch.ones(1), "e": {}}, [1]) for _ in range(2)])
    with pytest.raises(UnsupportedError, match=r"x\.contiguous\(\)"):
        dispatch.all_reduce([lazy], out=[lazy])
    assert dispatch.gather([lazy.contiguous()] * 2).batch_size == (4, 1)
    rows = TensorDict({"x": torch.ones(2), "s": NonTensorStack("a", "b")}, [2])
    with pytest.raises(UnsupportedError, match=r"x\.exclude\('s'\)"):
        dispatch.gather([rows] * 2)
    assert dispatch.gather([rows.exclude("s")] * 2).batch_size == (4,)


def test_static_leaves_under_jit():
    def work(world):
        own = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(world.rank))
        with pytest.raises(UnsupportedError, match="a traced call cannot take"):
            jax.jit(lambda x: world.all_gather([x, np.array(["a"])])[0])(jnp.ones(1))
        return eqx.filter_jit(lambda model: world.broadcast(model))(own)

    assert eqx.tree_equal(*on_ranks(work))
