"""What to run after an audit. Commands and code are meant to be copied as they stand."""

import shlex
from collections.abc import Iterator, Sequence

from tophub_server.core.audit import CAUSES, Audited, Fallback, summary
from tophub_server.core.records import DEFAULT_FORMAT, Format
from tophub_server.core.records.traits import Traits, traits_of
from tophub_server.core.registry import BUILTIN, RELEASES, Registry, Release, format01
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.releases import refused_options

_OWN_PACKAGE = "my-team"
_LONGHAND = (
    "Some of these keys are in a shorthand that no migrated log has. Call the operator with its "
    "strides, padding and dilation written out for every axis and side."
)


def next_steps(
    audited: Sequence[Audited],
    source: str | None,
    *,
    is_file: bool,
    holds: Format = DEFAULT_FORMAT,
    registry: Registry = BUILTIN,
) -> list[str]:
    """Without a `source`, each target was looked up in the package that TVM would load for it.

    `holds` is the format of a `source` that is a package.
    """
    release = _likeliest_release([item.fallback for item in audited], registry)
    steps = []
    for name in summary(audited):
        cause = CAUSES[name]
        steps.append(cause.advice)
        for item in (item for item in audited if item.cause is cause):
            traits = traits_of(item.fallback.key[0])
            holder = source or next(iter(item.result["searched"]), _OWN_PACKAGE)
            if cause.cure == "load":
                steps += _loading(item, holder, is_file, release, registry)
            elif cause.cure == "tune":
                # A package holds one format.
                package = _OWN_PACKAGE + f"-{traits.title.lower()}" * traits.hashed
                if source and not is_file and traits_of(holds) is traits:
                    package = source.partition("@")[0]
                steps.append(_tuning(traits, package))
    return list(dict.fromkeys(filter(None, steps)))


def _loading(
    item: Audited, source: str, is_file: bool, release: Release, registry: Registry
) -> Iterator[str]:
    """Says how to load a record. A file is always rewritten, since TVM may not load it as it is."""
    key = item.fallback.key
    traits = traits_of(key[0])
    command = f"{'migrate' if is_file else 'pull'} {shlex.quote(source)}"
    # A build may have been given the result of this very advice.
    output = "rekeyed2.log" if source.endswith("rekeyed.log") else "rekeyed.log"
    yield (
        f"Run `tophub {command} --for-tvm {release} -o {output}`, and build inside "
        f'`with {traits.context}("{output}"):`. If your TVM is not {release}, name its release.'
    )
    if not (is_file or traits.hashed):
        yield "If TVM downloads the package by itself, `tophub sync` refreshes its cache."
    if item.cause.name == "older_key" and registry.longhand(key) != key:
        yield _LONGHAND


def _tuning(traits: Traits, package: str) -> str:
    if not traits.context:
        return traits.tuning.format(package=package)
    return (
        f"Tune on the device itself, with `trials` set to 1000 or so: `{traits.tuning}`. "
        f'Then build inside `with {traits.context}("tuned.log"):`, and share the records with '
        f"`tophub upload tuned.log --package {package}`."
    )


def _likeliest_release(fallbacks: Sequence[Fallback], registry: Registry) -> Release:
    """The newest of the releases that ask for the most of these keys, on these targets."""
    asked = [fallback for fallback in fallbacks[:100] if fallback.target]
    return max(reversed(RELEASES), key=lambda r: sum(_asks(r, each, registry) for each in asked))


def _asks(release: Release, fallback: Fallback, registry: Registry) -> bool:
    target, key = parse_target(fallback.target), fallback.key
    if upgraded := format01.upgrade(key, format01.backends(target)):
        return release.reads_format_01 and format01.downgrade(upgraded, release) == key
    if release.reads_format_01 or refused_options(target, release).keys() & target.retired:
        return False
    if registry.template(key[0]) is None:
        return True
    return registry.longhand(key) in registry.spell(registry.signature(key), release)
