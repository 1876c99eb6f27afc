"""AutoTVM's direct GPU convolutions, as schedules of a fused function."""

import math
from collections.abc import Callable
from typing import Any

from tophub_server.autotvm.cuda import program
from tophub_server.autotvm.port import fusion
from tophub_server.core.functions.convolution import Recognised
from tophub_server.core.records import Config


def fused(template: Callable[[Any, Any, Config], None]) -> Callable[..., None]:
    """Schedule the sum by `template`, and do the epilogue as each thread writes its results."""

    def apply(schedule: Any, found: Recognised, config: Config) -> None:
        block, epilogue = fusion.flatten(schedule, found)
        template(schedule, block, config)
        if epilogue is not None:
            schedule.reverse_compute_inline(epilogue)

    return apply


def check_launch(module: Any, target: Any) -> None:
    """A record may come from a larger GPU than the target."""
    for kernel in program.lower(module).kernels:
        needs = {
            "max_num_threads": math.prod(kernel.launch.block),
            "max_shared_memory_per_block": kernel.launch.shared_bytes,
        }
        for limit, needed in needs.items():
            allowed = int(target.attrs.get(limit, needed))
            if needed > allowed:
                raise fusion.NotPortable(
                    f"it needs {needed}, and the target's {limit} is {allowed}"
                )
