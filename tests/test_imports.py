"""What importing and calling the library loads, and how it fares where parts are missing."""

import pytest

from tests.support.scripts import run_python


def test_no_framework_is_imported_until_it_is_named():
    run_python("""
        import sys
        import numpy as np
        import collectives

        def loaded():
            return {"torch", "jax", "mpi4py", "mlx", "ml_dtypes", "optree"} & set(sys.modules)

        assert collectives.dispatch.all_reduce([np.ones(1)] * 2) == [2, 2]
        assert not loaded(), loaded()
        assert "collectives.groups" not in sys.modules
        assert collectives.to_device(np.ones(1, "f4"), "jax:cpu:0") == 1
        assert "torch" not in loaded()
    """)


@pytest.mark.parametrize(
    ("missing", "present"), [("torch", "jax:cpu:0"), ("jax", "torch:cpu"), ("torch jax", "numpy")]
)
def test_without_some_frameworks(missing, present):
    done = run_python(f"""
        import sys
        sys.modules.update(dict.fromkeys({missing.split()}))
        import numpy as np
        import collectives

        assert {present!r} in map(str, collectives.devices())
        pair = collectives.dispatch.broadcast(np.float32([1, 2]), [{present!r}, "numpy"])
        assert [x.tolist() for x in collectives.dispatch.all_reduce(pair)] == [[2, 4]] * 2
        try:
            collectives.to_device(pair[1], "{missing.split()[0]}:cpu")
        except collectives.CollectiveError as error:
            print(error)
    """)
    assert f"plugin '{missing.split()[0]}' failed to load: ModuleNotFoundError" in done.stdout
    assert not done.stderr


def test_without_the_kernel_it_says_so_once():
    done = run_python("""
        import sys, warnings
        sys.modules["_collectives_kernel"] = None
        warnings.simplefilter("always")
        import numpy as np
        from collectives import dispatch

        pair = [np.float16([40000, 1]), np.float16([40000, 2])]
        assert dispatch.reduce(pair, "mean").tolist() == [40000, 1.5]
        assert dispatch.all_to_all(pair)[1].tolist() == [1, 2]
    """)
    assert done.stderr.count("without its compiled kernel") == 1
