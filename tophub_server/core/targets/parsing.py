"""Targets, read as TVM reads them."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.core.records.keys import checked_text
from tophub_server.core.targets.kinds import (
    COMMON_OPTIONS,
    CORTEX_M,
    KINDS,
    PACKAGE_ALIASES,
    PINNED_PACKAGES,
    RETIRED_OPTIONS,
    TargetKind,
)
from tophub_server.core.targets.tags import TAGS, tagged_target

MAX_TARGET_CHARS = 8192
MAX_ASKED_KEYS = 32
MAX_ASKED_OPTIONS = 128
_REMEMBERED_CHARS = 1_000_000
UNKNOWN_MODEL = "unknown"
_OLD_SPELLINGS = {"target": "mtriple"}
_OPTION = re.compile(r"[\w.-]+")
_QUOTING, _WORD = re.compile(r"""['"\\]"""), re.compile(r"[^ \t\r\n]+")
_DEVICE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}")


@dataclass(frozen=True, slots=True)
class Target:
    """Two targets are equal if they mean the same, however they are written."""

    identity: str
    """The target without defaults and retired options, in one fixed order."""
    kind: str = field(compare=False)
    keys: tuple[str, ...] = field(compare=False)
    model: str = field(compare=False)
    options: Mapping[str, str] = field(compare=False)
    """The options under today's names, in the order written. Lists are joined by commas."""
    spelling: str = field(compare=False)
    """The options as written, whatever their order and spacing."""
    text: str = field(compare=False)
    tables: tuple[str, ...] = field(compare=False)
    """TVM's lookup tables in which its records compete: one for `-model`, and one for each key."""

    @property
    def package(self) -> str | None:
        """The one package that TVM loads for this target by itself."""
        names = (self.options.get("device", ""), *self.keys, self.kind)
        aliased = (PACKAGE_ALIASES.get(name, name) for name in names)
        return next((name for name in aliased if name in PINNED_PACKAGES), None)

    @property
    def retired(self) -> dict[str, tuple[int, int]]:
        """The target's retired options, each with the first release that refuses it."""
        return {name: RETIRED_OPTIONS[name] for name in self.options if name in RETIRED_OPTIONS}

    @property
    def foreign_options(self) -> list[str]:
        """Options that no official release accepts. A fork may."""
        if self.kind not in KINDS:
            return []
        known = {*COMMON_OPTIONS.split(), *KINDS[self.kind].options.split(), *RETIRED_OPTIONS}
        return [name for name in self.options if name not in known]

    @property
    def device(self) -> str:
        """A short name for lists: `-model`, or else the most telling option."""
        if self.model != UNKNOWN_MODEL:
            return self.model
        names = (self.options.get(name) for name in ("tag", "mcpu", "arch", "device"))
        return next((name for name in names if name), self.kind)

    def edited(self, changes: Mapping[str, str | None]) -> str:
        """This target's text with options set, or dropped by `None`, under today's names."""
        if self.text.lstrip().startswith("{"):
            document = {**json.loads(self.text), **changes}
            return json.dumps({name: v for name, v in document.items() if v is not None})
        options = {**self.options, **changes}
        return render(self.kind, {name: v for name, v in options.items() if v is not None})

    def loadable(self) -> str:
        """The target's text, without retired options if TVM 0.19 would abort on them."""
        return self.edited(dict.fromkeys(self.retired)) if self.retired else self.text


class _Parsed(dict[str, Target]):
    """Bounded by the length of its texts, since one key may be stored for thousands of targets."""

    _chars = 0

    def __missing__(self, text: str) -> Target:
        target = _parse(text)
        if self._chars > _REMEMBERED_CHARS:
            self.clear()
            self._chars = 0
        self._chars += len(text) + 50
        self[text] = target
        return target


parse_target: Callable[[str], Target] = _Parsed().__getitem__


def _parse(text: str) -> Target:
    if len(text) > MAX_TARGET_CHARS:
        raise TooLarge(f"the target is longer than {MAX_TARGET_CHARS:,} characters")
    try:
        kind, written = _split(checked_text(text).strip())
        options = _under_todays_names(written)
        is_a_forks = _OPTION.fullmatch(kind) and options.keys() & {"keys", "device"}
        if kind not in KINDS and not is_a_forks:
            raise BadInput(f"{kind!r} is no kind of target; TVM has {', '.join(KINDS)}")
    except BadInput as error:
        raise BadInput(f"cannot read the target {text[:200]!r}: {error}") from None
    declared = KINDS.get(kind, TargetKind(()))
    keys = _keys(kind, declared, options)
    model = options.get("model") or UNKNOWN_MODEL
    telling = {
        name: value
        for name, value in sorted(options.items())
        if name not in ("keys", "device", "model", "host", *RETIRED_OPTIONS)
        and declared.defaults.get(name) != value
        and not (name == "tag" and value in TAGS)
    }
    identity = render(kind, {"keys": ",".join(keys), "model": model, **telling})
    tables = (*[f"-model={model}"] * (model != UNKNOWN_MODEL), *keys) or (identity,)
    spelling = render(kind, dict(sorted(written)))
    return Target(identity, kind, keys, model, options, spelling, text, tables)


@lru_cache(maxsize=64)
def parse_asked_target(text: str) -> Target:
    """Like `parse_target`, but a mistyped option is an error, since it would change the answer."""
    target = parse_target(text)
    if len(target.keys) > MAX_ASKED_KEYS or len(target.options) > MAX_ASKED_OPTIONS:
        raise TooLarge(
            f"a target has at most {MAX_ASKED_KEYS} keys and {MAX_ASKED_OPTIONS} options"
        )
    if target.foreign_options and not text.lstrip().startswith("{"):
        raise BadInput(
            f"TVM has no option -{target.foreign_options[0]} for {target.kind} targets; "
            "correct it or leave it out"
        )
    return target


def checked_device(name: str) -> str:
    if not _DEVICE_NAME.fullmatch(name):
        raise BadInput(
            f"{name[:100]!r} is no device name: use up to 100 letters, digits and _ . + -"
        )
    return name


def _split(text: str) -> tuple[str, list[tuple[str, str]]]:
    if text.startswith("{"):
        return _split_json(text)
    if meaning := tagged_target(text):
        kind, options = _split(meaning)
        return kind, [*options, ("tag", text)]
    try:
        words = shlex.split(text) if _QUOTING.search(text) else _WORD.findall(text)
    except ValueError:
        raise BadInput("a quotation is not closed") from None
    if not words:
        raise BadInput("it is empty")
    return words[0], list(_options(words[1:]))


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    rest = words[::-1]
    while rest:
        word = rest.pop()
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or not _OPTION.fullmatch(name) or (equals and not value):
            raise BadInput(f"{word!r} is not an option such as -model=v100")
        if not equals:
            value = rest.pop() if rest and not rest[-1].startswith("-") else "1"
        yield name, value


def _split_json(text: str) -> tuple[str, list[tuple[str, str]]]:
    try:
        document = json.loads(text)
        options = {checked_text(name): checked_text(_flat(v)) for name, v in document.items()}
    except (ValueError, RecursionError):
        raise BadInput("it starts like JSON, but is not valid JSON") from None
    if "kind" not in options:
        if not tagged_target(options.get("tag", "")):
            raise BadInput('it has no "kind"')
        kind, tagged = _split(options["tag"])
        options = {"kind": kind, **dict(tagged), **options}
    kind = options.pop("kind")
    derived = ("features", "feature.")
    return kind, [(n, v) for n, v in options.items() if v and not n.startswith(derived)]


def _flat(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_flat, value))
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    return "" if value is None else str(value)


def _under_todays_names(written: list[tuple[str, str]]) -> dict[str, str]:
    options: dict[str, str] = {}
    for old_name, value in written:
        name = _OLD_SPELLINGS.get(old_name, old_name)
        if name in options:
            raise BadInput(f"-{name} is given twice")
        options[name] = value
    return options


def _keys(kind: str, declared: TargetKind, options: Mapping[str, str]) -> tuple[str, ...]:
    keys = [key for key in options.get("keys", "").split(",") if key]
    if kind in ("llvm", "c") and _is_arm(options):
        keys += ["arm_cpu", "cpu"]
    given = bool(keys)
    if "device" in options:
        keys.append(options["device"])
    if not given:
        keys += declared.keys
    return tuple(dict.fromkeys(keys))


def _is_arm(options: Mapping[str, str]) -> bool:
    triple, cpu = options.get("mtriple", ""), options.get("mcpu", "")
    if cpu.startswith("cortex-m"):
        return cpu.startswith(CORTEX_M) or triple.startswith("aarch64")
    return triple.startswith(("arm", "aarch64"))


def render(kind: str, options: Mapping[str, str]) -> str:
    return " ".join([kind, *(f"-{name}={shlex.quote(value)}" for name, value in options.items())])
