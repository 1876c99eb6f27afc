"""Answers the requests of `engines.legacy`, each of which names a method of `Bench`."""

from __future__ import annotations

import json
from typing import Any

from .channel import Channel, become_expendable, summary
from .failures import Failure, Lack


def serve() -> None:
    channel = Channel()
    become_expendable()
    bench = None
    for text in channel.requests():
        request = json.loads(text)
        try:
            bench = bench or _start(channel)
            answer = getattr(bench, request.pop("do"))(**request)
        except Failure as failure:
            answer = {"failure": failure.to_json()}
        except Exception as error:
            lack = Lack(
                f"the legacy engine failed, which is not the record's fault: {summary(error)}"
            )
            answer = {"failure": lack.to_json()}
        channel.answer(answer)


def _start(channel: Channel) -> Any:
    try:
        import tvm
    except Exception as error:
        raise Lack(f"this interpreter cannot import TVM: {summary(error)}") from None
    try:
        import tvm.autotvm
        import tvm.topi
    except ImportError as error:
        version = getattr(tvm, "__version__", "of unknown version")
        raise Lack(
            f"the legacy engine needs TVM 0.7 to 0.19 with AutoTVM, and this is TVM {version} "
            f"({summary(error)})"
        ) from None
    from .bench import Bench

    return Bench(channel)
