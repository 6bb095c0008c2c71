"""What the errors of `from_jax` and `to_jax` advise gives the right value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from collectives import Mesh, UnsupportedError, distribute
from collectives_jax.interop import from_jax, to_jax

WHOLE = np.arange(4, dtype="float32")


def test_arrays_that_from_jax_refuses():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    split = jax.NamedSharding(mesh, jax.P("x"))
    with pytest.raises(UnsupportedError, match=r"Use jax\.device_put"):
        from_jax(jnp.asarray(WHOLE))
    array = jax.device_put(jnp.asarray(WHOLE), split)
    assert from_jax(array).full().tolist() == [0, 1, 2, 3]

    keys = jax.device_put(jax.random.split(jax.random.key(0)), split)
    with pytest.raises(UnsupportedError, match=r"key_data\(key\)"):
        from_jax(keys)
    data = jax.random.key_data(keys)
    assert from_jax(data).full().tolist() == data.tolist()

    with jax.set_mesh(mesh):
        terms = jnp.dot(array, array, out_sharding=jax.P(unreduced={"x"}))
        with pytest.raises(UnsupportedError, match="Reshard it in JAX"):
            from_jax(terms)
        assert from_jax(jax.sharding.reshard(terms, jax.P())).full().item() == 14


def test_tensors_that_to_jax_refuses():
    mesh = Mesh(3, jax.devices()[:3])
    for placements in ("S[0]", "P"):
        x = distribute(WHOLE, mesh, placements)
        with pytest.raises(UnsupportedError, match="Partial or uneven to R"):
            to_jax(x)
        assert to_jax(x.redistribute("R")).tolist() == [0, 1, 2, 3]
    x = distribute(WHOLE, Mesh(1, ["numpy"]), "R")
    with pytest.raises(UnsupportedError, match="a mesh of JAX devices"):
        to_jax(x)
    assert to_jax(x.redistribute("R", mesh)).tolist() == [0, 1, 2, 3]
    with pytest.raises(UnsupportedError, match=r"Use x\.full\(\)"):
        jax.jit(lambda x: to_jax(distribute(x, mesh, "R")))(WHOLE)
    assert jax.jit(lambda x: distribute(x, mesh, "R").full())(WHOLE).tolist() == [0, 1, 2, 3]
