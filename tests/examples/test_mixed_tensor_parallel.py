import collectives
from examples.mixed_tensor_parallel import largest_error, train


def test_the_gradients_are_those_of_one_process():
    halves, (whole,) = (collectives.launch(train, size, timeout=60) for size in (2, 1))
    assert largest_error(halves, whole) < 1e-5
    assert halves[1][-1][0] < 0.8 * halves[1][0][0]
