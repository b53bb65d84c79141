"""A run that has been started."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from samediff.compiler.lowering import raise_fault
from samediff.errors import SameDiffError
from samediff.inference.buffers import fill
from samediff.inference.errors import EngineError, ErrorCode, ErrorRecorder, recorded


class Request:
    """The handle that `enqueue` gives. Errors of the run itself surface in `result`.

    Attributes:
        error_recorder: Where those errors go instead of being raised; at first, the context's.
    """

    __slots__ = (
        "_buffers",
        "_cut",
        "_fault",
        "_messages",
        "_names",
        "_outputs",
        "_to_host",
        "error_recorder",
    )

    def __init__(
        self,
        names: Sequence[str],
        results: tuple[list[jax.Array], jax.Array | None],
        messages: Sequence[str],
        to_host: Callable[..., Any] | None,
        cut: Callable[[Sequence[Any]], list[Any]] | None,
        error_recorder: ErrorRecorder | None,
    ) -> None:
        self._names, (self._outputs, self._fault), self._messages = names, results, messages
        self._to_host, self._cut, self.error_recorder = to_host, cut, error_recorder
        self._buffers: Sequence[Any] = ()

    def done(self) -> bool:
        """Whether the device has finished, so that `result` will not wait for it."""
        return all(array.is_ready() for array in jax.tree.leaves((self._outputs, self._fault)))

    @recorded()
    def result(self, *, on_device: bool = False) -> dict[str, Any]:
        """Waits, and gives the outputs by name: NumPy arrays, or with `on_device` JAX arrays.

        After `enqueue_v2`, it fills the output arrays now, and gives those.
        """
        return self._finish(on_device)

    def _finish(self, on_device: bool) -> dict[str, Any]:
        outputs: list[Any] = self._outputs
        fault = self._fault
        if self._buffers:
            on_device = not all(isinstance(buffer, np.ndarray) for buffer in self._buffers)
        if self._to_host and not on_device:
            outputs, fault = self._to_host(outputs, fault)
        try:
            raise_fault(fault, self._messages)
        except SameDiffError as error:
            raise EngineError(str(error), ErrorCode.FAILED_EXECUTION) from None
        outputs = [y.block_until_ready() if on_device else np.array(y) for y in outputs]
        if self._cut:
            outputs = self._cut(outputs)
        for buffer, output in zip(self._buffers, outputs, strict=False):
            fill(buffer, output)
        return dict(zip(self._names, self._buffers or outputs, strict=True))
