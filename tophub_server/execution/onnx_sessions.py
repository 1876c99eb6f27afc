"""Runs ONNX models with onnxruntime, in a child. Tensors come and go in a `.npz` file."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from tophub_server.execution.machine import core_count
from tophub_server.execution.protocol import Refusal

_OFFSETS = 1 << 16
_SOURCE_PLACE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:[^(]*\(.*?\) )?(?:\[with .*?\] )?"
)


class Sessions:
    def __init__(self, weights_folder: str) -> None:
        self._options = options = onnxruntime.SessionOptions()
        # Its optimisations would put their own reading of the model in place of the file's.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = core_count(), 4
        # An arena, and weights that are packed, would take memory for speed in a few runs.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        for name, value in (
            ("disable_prepacking", "1"),
            ("intra_op.allow_spinning", "0"),
            ("model_external_initializers_file_folder_path", weights_folder),
        ):
            options.add_session_config_entry(f"session.{name}", value)
        self._rng = np.random.default_rng(0)
        self._sessions: dict[str, Any] = {}

    def open(self, model: str) -> None:
        try:
            if model not in self._sessions:
                providers = ["CPUExecutionProvider"]
                self._sessions[model] = onnxruntime.InferenceSession(
                    model, self._options, providers
                )
        except Exception as error:  # Its errors have no common base.
            raise _refusal(error) from None

    def run(self, model: str, names: Sequence[str], tensors: str) -> None:
        """Inputs that are not named get new numbers from -1 to 1 at each run."""
        with np.load(tensors) as file:
            inputs = dict(zip(names, file.values(), strict=True))
        session = self._sessions[model]
        shapes = {each.name: each.shape for each in session.get_inputs() if each.name not in inputs}
        try:
            outputs = session.run(None, inputs | self._noise(shapes))
        except Exception as error:
            raise _refusal(error) from None
        np.savez(
            tensors, *(x for each in outputs for x in (each if type(each) is list else [each]))
        )

    def _noise(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
        """They are views of one array, since a large model has thousands."""
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        numbers = self._rng.random(max(sizes.values(), default=0) + _OFFSETS, "float32")
        numbers *= 2
        numbers -= 1
        return {
            name: numbers[self._rng.integers(_OFFSETS) :][: sizes[name]].reshape(shape)
            for name, shape in shapes.items()
        }


def _refusal(error: Exception) -> Refusal:
    return Refusal(" ".join(_SOURCE_PLACE.sub("", str(error)).split())[:500])
