"""Tunes an AutoTVM template of the user's own TVM, in that template's own space."""

from __future__ import annotations

import json
import random
import time
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import tvm
from tvm import autotvm
from tvm.autotvm.task.space import ConfigEntity, FallbackConfigEntity

from tophub_server.execution.timing import Timer
from tophub_server.tuning.child import surrogate
from tophub_server.tuning.child.on_tvm import TvmTuner
from tophub_server.tuning.child.tuner import Costs
from tophub_server.validation.user_tvm.bench import Bench
from tophub_server.validation.user_tvm.programs import TemplateTask, frozen

_PARENTS = 3
_VALUES_OF_A_KNOB = 24
_STRANGERS = 100


class TemplateTuner(TvmTuner):
    """A config is the `entity` list of an AutoTVM record."""

    entry = "kernel"

    def __init__(self, kernel: Mapping[str, Any]) -> None:
        super().__init__(kernel)
        self._template([])  # Says so if this TVM lacks the template.
        self._target = tvm.target.Target(kernel["target"], kernel["host"])
        name, *arguments = frozen(kernel["workload"])
        self._task = autotvm.task.create(name, tuple(arguments), self._target)
        self._values = {
            knob: [_entities({knob: entity})[0] for entity in space.entities]
            for knob, space in self._task.config_space.space_map.items()
        }
        self._random = random.Random(0)

    def starts(self, incumbent: Any | None) -> list[str]:
        default = FallbackConfigEntity()
        with self._target, autotvm.task.ApplyConfig(default):
            self._task.func(*self._task.args)
        guesses = [incumbent, _entities(default._entity_map)]
        return [json.dumps(knobs) for knobs in guesses if knobs is not None]

    def propose(self, costs: Costs, hints: Sequence[str], count: int) -> list[str]:
        known = [(knobs, cost) for text, cost in costs.items() for knobs in self._readable(text)]
        parents = sorted((pair for pair in known if pair[1]), key=lambda pair: pair[1] or 0)
        pool = [self._drawn({}) for _ in range(_STRANGERS)]
        pool += [self._drawn(knobs) for hint in hints for knobs in self._readable(hint)]
        for knobs, _ in parents[:_PARENTS]:
            pool += self._neighbours(knobs)
        tried = {self._text(knobs) for knobs, _ in known}
        fresh = {self._text(knobs): knobs for knobs in pool}
        texts = [text for text in fresh if text not in tried]
        chosen = surrogate.most_promising(
            [(_features(knobs), cost) for knobs, cost in known],
            [_features(fresh[text]) for text in texts],
            count,
        )
        return [texts[at] for at in chosen]

    def build(self, config: str) -> Any:
        # Validation builds alike, so what is timed here can be checked there.
        task = self._template(json.loads(config))
        program, module = Bench().build(task, self._target, tuning=True)
        return self.finished(module), [*program.inputs, program.output]

    def timers(self, builds: Sequence[Any]) -> list[Timer]:
        device, timers = self.connect(), []
        for module, arguments in builds:
            arrays = (np.ones([int(n) for n in each.shape], str(each.dtype)) for each in arguments)
            timers.append(self.timer(device, module, [device.tensor(each) for each in arrays]))
        return timers

    def log(self, config: str, seconds: float) -> str:
        name, *arguments = self.kernel["workload"]
        record = {
            "input": [self.kernel["target"], name, arguments, {}],
            # TVM reads the knobs, and never the index.
            "config": {"index": 0, "code_hash": None, "entity": json.loads(config)},
            "result": [[seconds], 0, 0.0, time.time()],
            "version": 0.2,
            "tvm_version": tvm.__version__,
        }
        return json.dumps(record) + "\n"

    def _template(self, knobs: list[Any]) -> TemplateTask:
        return TemplateTask(self.kernel["workload"], knobs, self.kernel["target"])

    def _readable(self, text: str) -> Iterator[dict[str, Any]]:
        """The knobs by name, unless the config is some other template's."""
        try:
            knobs = {name: [name, kind, value] for name, kind, value in json.loads(text)}
        except (ValueError, TypeError):
            return
        if knobs.keys() >= self._values.keys():
            yield knobs

    def _drawn(self, wishes: Mapping[str, Any]) -> dict[str, Any]:
        """A random config, with those of the wished values that this space has."""
        return {
            name: wishes[name] if wishes.get(name) in values else self._random.choice(values)
            for name, values in self._values.items()
        }

    def _neighbours(self, knobs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        for name, values in self._values.items():
            for value in self._random.sample(values, min(len(values), _VALUES_OF_A_KNOB)):
                yield {**knobs, name: value}

    def _text(self, knobs: Mapping[str, Any]) -> str:
        return json.dumps([knobs[name] for name in self._values])


def _entities(by_name: Mapping[str, Any]) -> list[Any]:
    """The knobs as a record holds them, with -1 for a split's first factor, which TVM ignores."""
    entities = ConfigEntity(0, None, by_name, []).to_json_dict()["entity"]
    return [
        [name, kind, [-1, *value[1:]] if kind == "sp" else value]
        for name, kind, value in json.loads(json.dumps(entities, default=int))
    ]


def _features(knobs: Mapping[str, Any]) -> dict[str, Any]:
    """What the surrogate sees of a config: each factor of a split is a knob of its own."""
    features = {}
    for name, kind, value in knobs.values():
        parts = value[1:] if kind == "sp" and isinstance(value, list) else [value]
        features.update({f"{name} {at}": part for at, part in enumerate(parts)})
    return features
