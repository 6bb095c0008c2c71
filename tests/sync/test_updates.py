"""What a state may hold, and where an update lands."""

from collections import OrderedDict, namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, GradientError, MismatchError, UnsupportedError
from collectives.sync import Publisher, Subscriber, concat
from tests.advice.following import follow
from tests.sync.support import TIMEOUT, assert_same_bits, free_address, on_ranks, synced, update

W = np.arange(48, dtype="float32").reshape(8, 6)
Point = namedtuple("Point", "x y")


@pytest.fixture
def publisher(tmp_path):
    with Publisher(tmp_path, timeout=TIMEOUT) as made:
        yield made


def split(array, *spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def test_the_whole_state_of_any_frameworks(tmp_path):
    mesh = collectives.Mesh(3, ["numpy", "torch:cpu", "jax:cpu:1"])
    tensors = {
        "z": torch.nn.Parameter(torch.from_numpy(W.T.copy()).T),
        "numpy": W[::-1].copy()[::-1],
        "rows": split(W, ("b", "a")),
        "grid": split(W, "b", "a"),
        "replicas": split(W),
        ("uneven", 0): collectives.distribute(W, mesh, "S[0]"),
    }
    plain = {"step": 3, "rate": 0.5, "done": False, "none": None, "empty": {}}
    state = {"tensors": tensors, "plain": plain, "more": Point(np.float16(2), (np.ones((0, 2)),))}
    found = synced(tmp_path, state)
    assert list(found["tensors"]) == list(tensors)
    for tensor in found["tensors"].values():
        assert_same_bits(tensor, W)
    assert repr(found["plain"]) == repr(plain)
    assert_same_bits(found["more"]["x"], np.array(2, "float16"))
    assert found["more"]["y"][0].shape == (0, 2)


@pytest.mark.parametrize(("port", "transport"), [(False, "gloo"), (True, "auto"), (True, "gloo")])
def test_addresses_and_transports(tmp_path, caplog, port, transport):
    caplog.set_level("INFO", "collectives")
    big = np.arange(3 << 20, dtype="float32").reshape(3, 1024, 1024)
    address, views = free_address() if port else tmp_path, lambda src: src[1:].T.astype("bf16")
    found = synced(address, big, views, transport=transport)
    assert_same_bits(found, big[1:].T.astype(found.dtype))
    assert f"joined, on {'shm' if transport == 'auto' else transport}." in caplog.text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("port", "transport"), [(False, "shm"), (True, "gloo")])
def test_ends_that_seem_to_be_apart(tmp_path, monkeypatch, caplog, port, transport):
    """At a path they are as in two containers, and at a port as on two machines."""
    caplog.set_level("INFO", "collectives")
    monkeypatch.setattr("collectives.sync.pair._machine", lambda connection: str(id(connection)))
    if port:
        monkeypatch.setattr("collectives.launcher.select_transport._all_reach", lambda *_: False)
    assert_same_bits(synced(free_address() if port else tmp_path, W), W)
    assert f"joined, on {transport}." in caplog.text


def test_out_is_written_in_place_and_what_cannot_be_is_replaced(publisher, tmp_path):
    memory = torch.zeros(6, 16, dtype=torch.bfloat16)
    out = OrderedDict(strided=memory[:, ::2].T, step=0, jax=[split(np.zeros_like(W), "a")])

    def views(src):
        return {"jax": [src["w"]], "step": src["step"], "strided": src["w"].astype("bf16")}

    with Subscriber(tmp_path, views, out) as subscriber:
        for step in range(2):
            pulled = update(publisher, subscriber, {"w": W + step, "step": step + 5})
            assert pulled.tensors is out
            assert (pulled.version, out["step"]) == (step, step + 5)
            assert memory[:, ::2].T.tolist() == out["jax"][0].tolist() == (W + step).tolist()
            assert out["jax"][0].sharding == split(W, "a").sharding
    assert not memory[:, 1::2].any()


def test_new_tensors_go_to_the_device_and_are_never_overwritten(publisher, tmp_path):
    out = {"kept": np.zeros_like(W), "new": None}
    with Subscriber(tmp_path, out=out, device="jax:cpu:2") as subscriber:
        pulled = [update(publisher, subscriber, {"kept": W, "new": W + k}, "v") for k in range(3)]
    for k, (version, tensors) in enumerate(pulled):
        assert (version, tensors["new"].device) == ("v", jax.devices()[2])
        assert tensors["kept"] is out["kept"]
        assert_same_bits(tensors["new"], W + k)


def test_a_template_in_a_tuple_is_left_alone(tmp_path):
    out = Point(jnp.zeros_like(W), 0)
    found = synced(tmp_path, {"x": W, "y": 4}, out=out)
    assert (type(found), found.x.tolist(), found.y) == (Point, W.tolist(), 4)
    assert not out.x.any()


def test_tied_weights(publisher, tmp_path):
    weight, source = torch.zeros(8, 6), torch.from_numpy(W)
    with Subscriber(tmp_path, out={"embed": weight, "head": weight.detach()}) as subscriber:
        update(publisher, subscriber, {"embed": source, "head": source.detach()})
        assert_same_bits(weight, W)
        assert subscriber._layout.count(None) == 1  # it travelled once
        update(publisher, subscriber, {"embed": W + 1, "head": W + 1})
        assert_same_bits(weight, W + 1)
        with pytest.raises(
            MismatchError, match=r"\['embed'\] and .*\['head'\] are one tensor"
        ) as c:
            update(publisher, subscriber, {"embed": W, "head": W + 1})
        assert "`out` is mixed" in c.value.__notes__[0]


def test_weights_that_are_tied_by_one_dict_under_two_keys(publisher, tmp_path):
    layer = {"w": jnp.zeros_like(W)}
    with Subscriber(tmp_path, out={"embed": layer, "head": layer}) as subscriber:
        for embed, head in (W, W), (W + 1, W + 1):
            update(publisher, subscriber, {"embed": {"w": embed}, "head": {"w": head}})
            assert_same_bits(layer["w"], embed)
            assert subscriber._layout.count(None) == (embed is head)
        with pytest.raises(MismatchError, match=r"\['embed'\]\['w'\] and .* are one tensor"):
            update(publisher, subscriber, {"embed": {"w": W}, "head": {"w": W + 2}})
    assert_same_bits(layer["w"], W + 1)


def test_a_jitted_server_does_not_compile_again_after_an_update(tmp_path):
    out = [jnp.zeros_like(W), jnp.asarray(0.0), jax.device_put(W, jax.devices()[1])]
    before = [(each.committed, each.weak_type, each.device) for each in out]
    synced(tmp_path, [W, np.float32(2), -W], out=out)
    assert [(each.committed, each.weak_type, each.device) for each in out] == before
    assert [each.tolist() for each in out] == [W.tolist(), 2, (-W).tolist()]


def test_a_missing_key_is_shown_where_the_state_has_it(tmp_path):
    with pytest.raises(MismatchError, match=r"the key 'w'.* are \['params'\]\['w'\]\."):
        synced(tmp_path, {"params": {"w": W}}, lambda src: src["w"])


def test_tensors_in_one_memory_with_other_values_are_not_tied(tmp_path):
    z = torch.tensor([1 + 2j])
    assert synced(tmp_path, [z, z.conj(), z.imag, z.conj().imag]) == [1 + 2j, 1 - 2j, 2, -2]


def test_a_state_that_changes_its_layout_or_its_keys(publisher, tmp_path):
    calls, out = [], np.zeros((6, 4), "float32")

    def views(src):
        calls.append(src["w"].shape)
        return src["w"][2:6].T

    with Subscriber(tmp_path, views, out) as subscriber:
        states = [{"w": split(W, "a")}, {"w": split(W + 1, "a")}, {"w": split(W + 2, None, "b")}]
        for k, state in enumerate([*states, {"a": W, "w": (W + 3)[:7]}]):
            update(publisher, subscriber, state)
            assert_same_bits(out, (W + k)[2:6].T)
        assert calls == [(8, 6), (8, 6), (7, 6)]
        with pytest.raises(MismatchError, match=r"float32\[6, 4\], but its view is float32\[5, 4"):
            update(publisher, subscriber, {"w": W[:, :5]})
        assert_same_bits(out, (W + 3)[2:6].T)
        assert update(publisher, subscriber, {"w": W}).version == 5
        assert_same_bits(out, W[2:6].T)


def overlapping():
    memory = np.zeros((9, 6), "float32")
    return {"a": memory[1:], "w": memory[:-1]}


@pytest.mark.parametrize(
    ("views", "out", "kind", "text"),
    [
        (lambda src: src["ww"], None, MismatchError, r"the key 'ww'.* are \['w'\]"),
        (lambda src: src.w, None, UnsupportedError, r"plain dicts .* write \['w'\]"),
        (lambda src: {"w": src["w"] + 1}, None, UnsupportedError, r"\['w'\].*no values"),
        (lambda src: 1 / 0, None, ZeroDivisionError, "division"),
        (None, {"w": np.zeros((6, 8), "f4")}, MismatchError, r"out at \['w'\]: it is float32\[6"),
        (None, {"w": np.zeros((8, 6), "f2")}, MismatchError, r"\['w'\].*astype\(\"float16\"\)"),
        (None, {}, MismatchError, r"\['w'\], but out does not"),
        (None, {"w": W.copy(), "x": W.copy()}, MismatchError, r"out has a value at \['x'\]"),
        (None, {"w": torch.zeros(8, 6, requires_grad=True)}, GradientError, r"\['w'\]"),
        (None, {"w": torch.zeros(6).expand(8, 6)}, ArgumentError, r"\['w'\].*overlap"),
        (None, overlapping(), ArgumentError, r"\['a'\] and out at \['w'\] share memory"),
    ],
)
def test_an_error_names_the_key_writes_nothing_and_leaves_the_trainer_alone(
    publisher, tmp_path, caplog, views, out, kind, text
):
    out = None if out is None else {"a": np.zeros_like(W), **out}
    with Subscriber(tmp_path, views, out) as subscriber, pytest.raises(kind, match=text):
        update(publisher, subscriber, {"a": W, "w": W})
    assert out is None or not out["a"].any()
    assert "dropped the subscriber" in caplog.text
    with Subscriber(tmp_path) as sound:
        assert_same_bits(update(publisher, sound, W).tensors, W)


def test_a_conjugate_view_in_out_is_not_tied_to_its_base(tmp_path):
    z, out = torch.tensor([1 + 2j]), torch.zeros(1, dtype=torch.complex64)
    with pytest.raises(ArgumentError, match="share memory"):
        synced(tmp_path, [z, z], out=[out, out.conj()])
    assert not out.any()


def test_a_subscriber_cannot_ask_for_the_state_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr("collectives.sync.reads._FREE_ELEMENTS", 0)
    assert synced(tmp_path, W, lambda src: concat([src] * 16)).shape == (128, 6)
    with pytest.raises(UnsupportedError, match=r"refused the views: .*16 times"):
        synced(tmp_path, W, lambda src: concat([src] * 17))


def test_what_a_state_cannot_hold_is_refused_by_key_and_drops_nobody(publisher, tmp_path):
    terms = collectives.distribute(W, collectives.Mesh(2, ["numpy"] * 2), "P")
    gone = jnp.ones(2)
    gone.delete()
    with Subscriber(tmp_path) as subscriber:
        publisher.wait_for(1)
        for leaf in terms, gone, object(), 2**70, jax.random.key(0):
            with pytest.raises(collectives.CollectiveError, match=r"push: the state at \['x'\]"):
                publisher.push({"w": W, "x": leaf})
        with pytest.raises(UnsupportedError, match="tracer"):
            jax.jit(publisher.push)(W)
        with pytest.raises(UnsupportedError, match="version"):
            publisher.push(W, 0.5)
        assert update(publisher, subscriber, W).version == 0


def take(address, views=None, pulls=1, **options):
    with Subscriber(address, views, timeout=TIMEOUT, **options) as subscriber:
        return [subscriber.pull() for _ in range(pulls)]


@pytest.mark.parametrize(("port", "transport"), [(False, "auto"), (True, "gloo")])
def test_a_trainer_of_several_ranks(tmp_path, port, transport):
    address = free_address() if port else tmp_path / "weights"

    def train(world):
        mesh, last = (collectives.Mesh(-1, group=world, ranks=r) for r in ([2, 0, 1], [2]))
        with Publisher(address, world, TIMEOUT, "secret", transport=transport) as publisher:
            counts = [publisher.wait_for(2)]
            for step in range(2):
                state = {"w": collectives.distribute(W + step, mesh, "S[0]"), "rank": world.rank}
                state |= {"last": collectives.distribute(W, last, "R"), world.rank: W[world.rank]}
                counts.append(publisher.push(state, np.int64(step)))
            return counts

    def views(src):
        return concat([src["w"][::-1, 1], src["last"][0], src[1]]), src["rank"]

    serves = [partial(take, address, each, 2, token="secret") for each in (views, None)]
    trained, viewed, whole = on_ranks(train, 3, *serves)
    assert trained == [[2, 2, 2]] * 3
    for step in range(2):
        expected = np.concatenate([W[::-1, 1] + step, W[0], W[1]])
        assert (viewed[step].version, viewed[step].tensors[1]) == (step, 0)
        assert_same_bits(viewed[step].tensors[0], expected)
        assert_same_bits(whole[step].tensors["w"], W + step)
    assert not list(tmp_path.iterdir())


def test_ranks_that_disagree(tmp_path):
    def train(world):
        with Publisher(tmp_path, world, TIMEOUT) as publisher:
            with pytest.raises(MismatchError, match=r"version=0.*version=1"):
                publisher.push(W, world.rank)
            with pytest.raises(collectives.CollectiveError, match=r"the state at \['w'\]"):
                publisher.push({"w": object() if world.rank else W})
            publisher.wait_for(1)
            return publisher.push({"w": W[world.rank :]})

    def serve():
        with pytest.raises(MismatchError, match=r"at \['w'\], .* rank 1 differs"):
            take(tmp_path)

    assert on_ranks(train, 2, serve)[0] == [0, 0]


def test_shards_that_no_rank_of_the_publisher_holds(tmp_path):
    def train(world):
        x = collectives.distribute(W, collectives.Mesh(2, group=world), "S[0]")
        if world.is_main:
            assert_same_bits(synced(tmp_path, {"w": x}, lambda src: src["w"][:4]), W[:4])
            with pytest.raises(MismatchError, match=r"no rank .* holds \['w'\] at \(4, 0\)"):
                synced(tmp_path, {"w": x})
        world.barrier()

    on_ranks(train, 2)


def test_advice_that_is_followed_works(tmp_path):
    state, out = {"w": W, "half": W.astype("float16")}, torch.zeros(8, 6, dtype=torch.bfloat16)
    follow(
        lambda: synced(tmp_path, W, out=out),
        r'End the view with \.astype\("(\w+)"\)',
        lambda dtype: synced(tmp_path, W, lambda src: src.astype(dtype), out),
        W.tolist(),
    )
    follow(
        lambda: synced(tmp_path, state, lambda src: concat([src["w"], src["half"]])),
        r'Cast one, as with \.astype\("(\w+)"\)',
        lambda to: synced(tmp_path, state, lambda src: concat([src["w"], src["half"].astype(to)])),
        W.tolist() * 2,
    )
    follow(
        lambda: synced(tmp_path, {"value": W}, lambda src: src.T),
        r"such as \['(\w+)'\]",
        lambda key: synced(tmp_path, {"value": W}, lambda src: src[key].T),
        W.T.tolist(),
    )
    follow(
        lambda: synced(tmp_path, Point(W, 0), lambda src: src.x),
        r"write \['(\w+)'\]",
        lambda key: synced(tmp_path, Point(W, 0), lambda src: src[key]),
        W.tolist(),
    )
    mesh = collectives.Mesh(2, ["numpy"] * 2)
    rows, terms = (collectives.distribute(*each) for each in [(-W, mesh, "S[0]"), (W, mesh, "P")])
    follow(
        lambda: synced(tmp_path, W, out=rows),
        r"a ShardedTensor's \.shards, and have views slice the same parts",
        lambda: synced(tmp_path, W, lambda src: [src[:4], src[4:]], rows.shards) and rows.full(),
        W.tolist(),
    )
    follow(
        lambda: pushed_to_nobody(tmp_path, terms),
        "Redistribute that axis to (R) first",
        lambda placement: synced(tmp_path, terms.redistribute(placement)),
        W.tolist(),
    )
    follow(
        lambda: pushed_to_nobody(tmp_path, jax.random.key(7)),
        r"Pass jax\.random\.key_data\(key\)",
        lambda: synced(tmp_path, jax.random.key_data(jax.random.key(7))),
        [0, 7],
    )


def pushed_to_nobody(address, state):
    with Publisher(address) as publisher:
        publisher.push(state)
