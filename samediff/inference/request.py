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
        "error_recorder",
    )

    def __init__(
        self,
        names: Sequence[str],
        results: tuple[list[jax.Array], jax.Array | None],
        messages: Sequence[str],
        cut: Callable[[Sequence[Any]], list[Any]] | None,
        error_recorder: ErrorRecorder | None,
    ) -> None:
        self._names, (self._outputs, self._fault), self._messages = names, results, messages
        self._cut, self.error_recorder = cut, error_recorder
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
        if self._buffers:
            on_device = not all(isinstance(buffer, np.ndarray) for buffer in self._buffers)
        # Outputs in pinned host memory would be quicker to read, but using them from several
        # threads crashed the process.
        for array in () if on_device else self._outputs:
            array.copy_to_host_async()
        try:
            raise_fault(self._fault, self._messages)
        except SameDiffError as error:
            raise EngineError(str(error), ErrorCode.FAILED_EXECUTION) from None
        outputs = [y.block_until_ready() if on_device else np.array(y) for y in self._outputs]
        if self._cut:
            outputs = self._cut(outputs)
        for buffer, output in zip(self._buffers, outputs, strict=False):
            fill(buffer, output)
        return dict(zip(self._names, self._buffers or outputs, strict=True))
