"""AutoTVM log format 0.1, which TVM wrote and read up to 0.6."""

import json
from dataclasses import replace
from typing import Any

from tophub_server.core.errors import BadInput
from tophub_server.core.records import Record
from tophub_server.core.records.keys import Key, freeze
from tophub_server.core.registry import format01
from tophub_server.core.targets import Target, parse_target
from tophub_server.formats.autotvm import format02


def decode(document: dict[str, Any], text: bytes, line: int) -> Record:
    """Read one line, given as parsed JSON too. Raises `BadInput` with the cause."""
    match document:
        case {
            "i": [
                str(target),
                str(task),
                list(arguments),
                kwargs,
                workload,
                {"e": knobs} as config,
            ],
            "r": result,
        }:
            pass
        case _:
            raise BadInput(
                'not an AutoTVM record: in format 0.1, "i" is [target, task, arguments, '
                'keyword arguments, workload, config with "e"] and "r" is the result'
            )
    task_key: Key = freeze([task, *arguments])
    legacy_key = format01.flatten(task_key) if workload is None else _checked_workload(workload)
    key = _key(task_key, legacy_key, parse_target(target), config.get("t"))
    # All else means the same in both formats, so one reader checks both.
    same_in_format_02 = {
        "input": [target, key[0], key[1:], kwargs],
        "config": {"index": config.get("i"), "code_hash": config.get("c"), "entity": knobs},
        "result": result,
    }
    try:
        rewritten = json.dumps(same_in_format_02).encode()
    except RecursionError:
        raise BadInput("the record is nested too deep") from None
    return replace(format02.decode(rewritten, line), legacy_key=legacy_key, text=text)


def encode(record: Record) -> bytes:
    """The line for a record that has a `legacy_key`, without its ending."""
    if record.legacy_key is None:
        raise ValueError("the record has not been migrated to a release that reads format 0.1")
    name, *workload = record.legacy_key
    ancestor = format01.ancestor_of(record.template)
    if ancestor is None:
        task, arguments, template_key = name, list(record.key[1:]), ""
    else:
        task, template_key = f"topi_nn_{name}", ancestor.template_key
        arguments = format01.task_arguments(record.legacy_key)
    config = record.config
    entity = {"i": config.index, "t": template_key, "c": config.code_hash, "e": config.knobs}
    kwargs = json.loads(record.kwargs)
    document = {
        "i": [record.target, task, arguments, kwargs, [name, *workload], entity],
        "r": [record.costs, record.error_no, record.all_cost, record.timestamp],
        "v": 0.1,
    }
    return json.dumps(document).encode()


def workload_keys(workload: Key, target: Target) -> list[Key]:
    """A format 0.1 workload as the key of each template that the target has for it."""
    template_keys = dict.fromkeys(ancestor.template_key for ancestor in format01.ANCESTORS)
    backends = format01.backends(target)
    keys = (format01.upgrade(workload, backends, each) for each in template_keys)
    # A record of a fork's template key is stored under the workload itself.
    return [*filter(None, keys), workload]


def _checked_workload(workload: Any) -> Key:
    if not isinstance(workload, list) or not workload or not isinstance(workload[0], str):
        raise BadInput("the workload field must be a list that starts with an operator's name")
    key: Key = freeze(workload)
    return key


def _key(task_key: Key, workload: Key, target: Target, template_key: Any) -> Key:
    # x86 and Intel logs of 2018 leave the template key empty.
    chosen = template_key if isinstance(template_key, str) and template_key else "direct"
    if upgraded := format01.upgrade(workload, format01.backends(target), chosen):
        return upgraded
    # A user's template: its workload is its task, flattened, and the task is format 0.2's key.
    return task_key if format01.flatten(task_key) == workload else workload
