"""Searches the spaces of our own rules. A config is a rule's name and knobs, as a JSON object."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from tophub_server.compiler.rules.space import Config, Space, Unfit
from tophub_server.tuning.child import surrogate
from tophub_server.tuning.child.tuner import Costs

_PARENTS = 3
_MOST_CANDIDATES = 500


def text_of(config: Config) -> str:
    return json.dumps(config.to_json())


class RuleSearch:
    """Tries the neighbours of the fastest configs, in the order that a surrogate advises."""

    def __init__(self, spaces: Sequence[Space]) -> None:
        self._spaces = {space.rule: space for space in spaces}
        self._picks = {space.rule: space.pick() for space in spaces}
        self._neighbours = cache(lambda config: self._spaces[config.rule].neighbours(config))
        self._knobs = cache(self._fitted_knobs)

    def apply(self, text: str) -> Any:
        config = Config.from_json(json.loads(text))
        if config.rule not in self._spaces:
            raise Unfit(f"no rule for a {config.rule} fits this function")
        return self._spaces[config.rule].apply(config)

    def propose(self, costs: Costs, hints: Sequence[str], count: int) -> list[str]:
        known = {config: cost for text, cost in costs.items() for config in self._readable([text])}
        seen = {repr(self._knobs(config)) for config in known}

        def unseen(configs: Iterable[Config]) -> Iterator[Config]:
            for config in configs:
                if (knobs := repr(self._knobs(config))) not in seen:
                    seen.add(knobs)
                    yield config

        hinted = (c for c in self._readable(hints) if self._spaces[c.rule].is_sensible(c))
        pool = list(unseen([*hinted, *self._picks.values()]))
        ranked = sorted((config for config in known if known[config]), key=lambda c: known[c] or 0)
        for number, parent in enumerate(ranked):
            if len(pool) >= (_MOST_CANDIDATES if number < _PARENTS else count):
                break
            pool += unseen(self._neighbours(parent))
        chosen = surrogate.most_promising(
            [(self._knobs(config), cost) for config, cost in known.items()],
            [self._knobs(config) for config in pool],
            count,
        )
        return [text_of(pool[at]) for at in chosen]

    def _readable(self, texts: Iterable[str]) -> Iterator[Config]:
        """Stored trials may be traces, or configs of an earlier form of a rule."""
        for text in texts:
            try:
                config = Config.from_json(json.loads(text))
                if [(name, type(value)) for name, value in config.knobs] == [
                    (name, type(value)) for name, value in self._picks[config.rule].knobs
                ]:
                    self._knobs(config)
                    yield config
            except (ValueError, TypeError, LookupError, Unfit):
                continue

    def _fitted_knobs(self, config: Config) -> dict[str, Any]:
        """Knobs are upper bounds, so that several configs may come to one schedule."""
        fit = getattr(self._spaces[config.rule], "fit", None)
        return {"rule": config.rule, **(asdict(fit(config)) if fit else dict(config.knobs))}
