"""MLX arrays. Their memory is unified, so there is one device, which NumPy reads in place."""

import mlx.core as mx
import numpy as np

from collectives import Backend, Device, TensorSpec, UnsupportedError, as_dtype


class MlxBackend(Backend):
    name = "mlx"

    def owns(self, value: object) -> bool:
        return isinstance(value, mx.array)

    def describe(self, tensor: mx.array) -> TensorSpec:
        try:  # under mx.grad the values can be read, and the gradient would silently be zero
            mx.async_eval(mx.stop_gradient(tensor, stream=mx.cpu))
        except ValueError as error:
            raise UnsupportedError("it is under mx.grad, vmap or compile. Call outside.") from error
        return TensorSpec(tuple(tensor.shape), as_dtype(tensor.dtype), Device("mlx"))

    def to_host(self, tensor: mx.array) -> np.ndarray:
        if tensor.dtype == mx.bfloat16:  # which the buffer protocol has no code for
            return np.asarray(tensor.view(mx.uint16)).view(as_dtype("bfloat16"))
        return np.asarray(tensor)

    def from_host(self, array: np.ndarray, device: Device) -> mx.array:
        # Left to choose, MLX would narrow float64.
        return mx.array(array, mx.float64 if array.dtype == np.float64 else None)

    def check_result(self, spec: TensorSpec) -> None:
        if spec.dtype.name.startswith(("complex128", "float8")):
            raise UnsupportedError(f"MLX has no {spec.dtype}. Cast to a dtype that it has first.")

    def version(self) -> str:
        return mx.__version__
