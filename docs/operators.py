"""Writes docs/operators.md from the converters. Run it as `python -m docs.operators`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import onnx

from tophub_server.compiler.frontend.onnx import operators
from tophub_server.compiler.frontend.onnx.node import CONVERTERS, TYPES

HEAD = """\
# ONNX operators

`tophub build` takes these operators, in every opset. It [refuses](build.md#onnx) a node of any other, and a node with an
attribute, an input or an output that its converter cannot honour.
"""  # noqa: E501


def listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def reference() -> str:
    families = defaultdict(list)
    for (domain, name), converter in CONVERTERS.items():
        module = converter.convert.__module__.removeprefix(f"{operators.__name__}.")
        families[f"`{domain}`" if domain else module.replace("_", " ").capitalize()].append(name)
    others = {
        schema.name: schema.has_function or schema.has_context_dependent_function
        for schema in onnx.defs.get_all_schemas()
        if not schema.domain and ("", schema.name) not in CONVERTERS
    }
    rows = [
        *sorted(families.items()),
        ("Built from their bodies in the standard", [name for name in others if others[name]]),
        ("**Not supported**", [name for name in others if not others[name]]),
    ]
    table = "".join(f"| {family} | {listed(names)} |\n" for family, names in rows)
    return (
        f"{HEAD}\n| Family | Operators |\n|---|---|\n{table}\nTensors may be {', '.join(TYPES)}.\n"
    )


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(reference())
