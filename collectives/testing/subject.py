"""The devices under test: tensors made and read through their backends alone, and judged."""

from collections.abc import Sequence
from typing import Any
from unittest import SkipTest

import numpy as np

from collectives.core.dtypes import Array, DType, as_dtype
from collectives.core.errors import CollectiveError, RouteError, UnsupportedError
from collectives.core.operations import OPERATIONS
from collectives.core.specs import Device, Shape, Tensor, TensorSpec, Tree
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.testing import oracle, samples

FLOAT32 = np.dtype(np.float32)


class ConformanceError(CollectiveError, AssertionError):
    """A check of the conformance kit found a fault."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ConformanceError(fault)


def backend_of(device: Device) -> Backend:
    return registry.catalog.backends[device.backend]


def make(array: Array, device: Device) -> Tensor:
    return backend_of(device).from_host(np.array(array, order="C"), device)


def read(tensor: Tensor) -> Array:
    return np.array(backend_of(registry.describe(tensor).device).to_host(tensor))


def expect(
    what: str, tensor: Tensor, device: Device, want: Array, bound: float | None = None
) -> None:
    """`tensor` must be on `device` with the values `want`, to within `bound` if there is one."""
    spec = registry.describe(tensor)
    require(spec.device is device, f"{what} is on {spec.device}, but should be on {device}.")
    got = read(tensor)
    for found in spec, got:
        require(
            (found.shape, found.dtype) == (want.shape, want.dtype),
            f"{what} is {found.dtype}{list(found.shape)}, but should be "
            f"{want.dtype}{list(want.shape)}.",
        )
    wrong = np.flatnonzero(samples.wrong_elements(got, want, bound))
    if wrong.size:
        at = tuple(map(int, np.unravel_index(wrong[0], want.shape)))
        raise ConformanceError(
            f"{what} has {wrong.size} wrong elements of {want.size}. At {list(at)} it has "
            f"{got[at]} (bytes {got[at].tobytes().hex()}), but should have {want[at]} "
            f"(bytes {want[at].tobytes().hex()})."
        )


class Subject:
    """What one check works on: a member on each of `devices`, and the `ops` that run them."""

    def __init__(self, devices: Sequence[Device], ops: CollectiveOps) -> None:
        self.devices, self.ops = list(devices), ops
        self.count = len(self.devices)
        self.declines: list[str] = []
        self.calls = 0
        self._random = np.random.default_rng(0)

    def dtype(self, name: str) -> DType:
        """The dtype, if the devices hold it. A backend may refuse any but float32."""
        dtype = as_dtype(name)
        for device in self.devices if dtype != FLOAT32 else ():
            try:
                backend_of(device).check_result(TensorSpec((1,), dtype, device))
            except UnsupportedError as refusal:
                raise SkipTest(f"{device.backend} refuses {dtype}") from refusal
        return dtype

    def bits(self, shape: Shape, dtype: DType = FLOAT32) -> list[Array]:
        return [samples.any_bits(self._random, shape, dtype) for _ in self.devices]

    def operands(self, shape: Shape, dtype: DType = FLOAT32) -> list[Array]:
        return [samples.operands(self._random, shape, dtype) for _ in self.devices]

    def tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        return list(map(make, arrays, self.devices))

    def call(
        self, operation: str, tensors: Sequence[Tensor], **options: Any
    ) -> list[Tensor] | None:
        """A result or None for each member; or None if the engine under test declines."""
        row = OPERATIONS[operation]
        arguments = (tensors[0], self.devices) if row.senders == "one" else (list(tensors),)
        try:
            results = getattr(self.ops, operation)(*arguments, **options)
        except RouteError as declined:
            self.declines.append(str(declined))
            return None
        results = self._by_member(operation, results, options)
        self.calls += any(result is not None for result in results)  # or no engine was needed
        return results

    def compare(
        self,
        operation: str,
        arrays: Sequence[Array],
        tensors: Sequence[Tensor] | None = None,
        **options: Any,
    ) -> list[Tensor]:
        """Make the call, and hold its results to the oracle's and its inputs to their values."""
        tensors = self.tensors(arrays) if tensors is None else tensors
        results = self.call(operation, tensors, **options)
        if results is None:
            return []
        shown = [f"{len(arrays)} x {arrays[0].dtype}{list(arrays[0].shape)}"]
        shown += [f"{key}={value!r}" for key, value in options.items() if key != "out"]
        what = f"{operation}({', '.join(shown)})"
        self.judge(what, operation, arrays, results, **options)
        if "out" not in options:
            for member, (tensor, array) in enumerate(zip(tensors, arrays)):
                expect(f"after {what}, input {member}", tensor, self.devices[member], array)
        return results

    def judge(
        self, what: str, operation: str, arrays: Sequence[Array], results: Tree, **options: Any
    ) -> None:
        row, bound = OPERATIONS[operation], None
        options.pop("out", None)
        if dtype := options.pop("dtype", None):
            arrays = [array.astype(dtype) for array in arrays]
        if not options.pop("deterministic", False) and row.combine == "fold":
            bound = samples.rounding_bound(arrays, options.get("op", "sum"), options.get("weights"))
        arguments = (arrays[0], self.devices) if row.senders == "one" else (arrays,)
        expected = getattr(oracle, operation)(*arguments, **options)
        require(len(results) == self.count, f"{what} gave {len(results)} results.")
        for member, want in enumerate(self._by_member(operation, expected, options)):
            where, result = f"{what}: result {member}", results[member]
            require((result is None) == (want is None), f"{where} is {result!r}.")
            if want is not None:
                expect(where, result, self.devices[member], want, bound)
            if member and operation == "all_reduce":
                same = f"{where}, which must have the bits of result 0,"
                expect(same, result, self.devices[member], read(results[0]))

    def _by_member(self, operation: str, results: Tree, options: dict[str, Any]) -> list[Tensor]:
        if not OPERATIONS[operation].rooted:
            return list(results)
        return [results if i == options.get("root", 0) else None for i in range(self.count)]
