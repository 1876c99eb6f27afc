"""Builds, runs and times one record after another. Arrays travel as files in a shared folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tvm

from tophub_server.execution.devices import TvmDevice
from tophub_server.execution.guards import Argument
from tophub_server.execution.protocol import Refusal, running, summary
from tophub_server.validation.failures import RecordFailed, Unsupported
from tophub_server.validation.user_tvm import replay
from tophub_server.validation.user_tvm.programs import LoweredTemplate, TemplateTask, device_code

_SUBEXPRESSIONS = "tir.CommonSubexprElimTIR"
_LAUNCH_ERRORS = (
    "LAUNCH_OUT_OF_RESOURCES",
    "CUDA_ERROR_INVALID_VALUE",
    "CL_INVALID_WORK_GROUP_SIZE",
    "CL_INVALID_WORK_ITEM_SIZE",
)
_NO_MEMORY = ("OUT_OF_MEMORY", "out of memory", "ALLOCATION_FAILURE")
_ACCESS_ERRORS = ("ILLEGAL_ADDRESS", "illegal memory access", "misaligned address")


class Bench:
    def __init__(self) -> None:
        self._last_build: tuple[str, Any, Any] | None = None

    def version(self) -> dict[str, Any]:
        return {"version": tvm.__version__}

    def processor(self, rpc: Any, own_triple: str | None) -> dict[str, Any]:
        if not tvm.get_global_func("target.build.llvm", allow_missing=True):
            raise Unsupported("not_installed", f"this TVM {tvm.__version__} was built without LLVM")
        return TvmDevice(rpc).processor(own_triple)

    def gpu(self, rpc: Any, kind: str) -> dict[str, Any]:
        if not tvm.get_global_func(f"target.build.{kind}", allow_missing=True):
            reason = f"this TVM {tvm.__version__} was built without {kind}"
            raise Unsupported("not_installed", reason)
        return TvmDevice(rpc, kind).gpu()

    def vta(self) -> dict[str, Any]:
        try:
            import vta

            environment = vta.get_env()
        except Exception as error:
            reason = f"this TVM {tvm.__version__} has no VTA ({summary(error)})"
            raise Unsupported("not_installed", reason) from None
        return {
            "board": environment.TARGET,
            "hardware": environment.BITSTREAM,
            "host": environment.target_host,
        }

    def run(self, task: Any, site: Any, folder: str, listing: bool) -> dict[str, Any]:
        """Run the program that a model would contain, and save its output."""
        program, module = self.build(TemplateTask(**task), _target(site), tuning=False)
        metrics: dict[str, Any] = {"listing": str(program.module)} if listing else {}
        try:
            metrics.update(self._execute(module, program, site, Path(folder)))
        except Refusal as refusal:
            refusal.fields.setdefault("metrics", {}).update(metrics)
            raise
        return metrics

    def lower_for_emulator(self, task: Any, target: str, listing: bool) -> dict[str, Any]:
        """The kernels that a model would contain, and the tensors that they take and give."""
        own = tvm.target.Target(target)
        # Naming common parts of indices changes no value, and takes seconds in unrolled code.
        with tvm.transform.PassContext(disabled_pass={_SUBEXPRESSIONS}):
            program = TemplateTask(**task).lower(own)
            code = device_code(program.module, own)
        return {
            "code": code,
            "inputs": program.input_names,
            "output": [_shape(program.output), str(program.output.dtype)],
            "metrics": {"listing": str(program.module)} if listing else {},
        }

    def describe(self, workload: Any) -> dict[str, Any]:
        return replay.facts(replay.load(workload))

    def replay_for_emulator(self, workload: Any, trace: Any, target: str) -> dict[str, Any]:
        own = tvm.target.Target(target)
        with own, tvm.transform.PassContext(disabled_pass={_SUBEXPRESSIONS}):
            module = replay.lowered(replay.load(workload), trace)
            return {"code": device_code(module, own), "listing": str(module)}

    def replay(self, workload: Any, trace: Any, site: Any, folder: str) -> dict[str, Any]:
        """Run a function on a CPU, with or without a trace, on the arrays of `arguments.npz`."""
        with _target(site), tvm.transform.PassContext(disabled_pass={_SUBEXPRESSIONS}):
            lowered = replay.lowered(replay.load(workload), trace)
            built = tvm.build(lowered, target=_target(site))
        device, path = TvmDevice(site["rpc"]), Path(folder, "arguments.npz")
        module = device.load(built)
        with np.load(path) as arrays:
            arguments = [Argument(name, arrays[name], device, writable=True) for name in arrays]
        np.savez(path, *self._call(module, arguments, device, site["evidence"] if trace else None))
        seconds = device.seconds(module, "kernel", [argument.tensor for argument in arguments])
        return {"time_s": seconds, "listing": str(lowered)}

    def run_unscheduled(self, task: Any, site: Any, folder: str) -> dict[str, Any]:
        """Run the template's computation with no schedule, on a CPU, and save its output."""
        program = TemplateTask(**task).lower_unscheduled(_target(site))
        device = TvmDevice(site["rpc"])
        module = device.load(self._compile(program, _target(site)))
        arguments = _arguments(program, device, Path(folder))
        seconds = device.seconds(module, "kernel", [argument.tensor for argument in arguments])
        np.save(Path(folder, "unscheduled.npy"), arguments[-1].inspect()[0])
        return {"unscheduled_time_s": seconds}

    def time(self, task: Any, site: Any) -> dict[str, Any]:
        """Time the program that AutoTVM timed."""
        program, module = self.build(TemplateTask(**task), _target(site), tuning=True)
        device = TvmDevice(site["rpc"], site["kind"])
        tensors = (*program.inputs, program.output)
        ones = [device.tensor(np.ones(_shape(tensor), str(tensor.dtype))) for tensor in tensors]
        return {"time_s": device.seconds(device.load(module), "kernel", ones)}

    def build(self, task: TemplateTask, target: Any, tuning: bool) -> tuple[LoweredTemplate, Any]:
        cause = ""
        for passes in _pass_contexts(task):
            with passes:
                program = task.lower(target, tuning)
                if "pragma_import_c" in str(program.module):  # Only TVM's C back end compiles it.
                    raise Unsupported(
                        "cannot_build",
                        f"{task.name} calls C source of its own, written for its processor's "
                        "instructions, which this engine does not compile",
                    )
                try:
                    return program, self._compile(program, target)
                except Exception as error:
                    cause = summary(error)
        reason = f"{task.name} lowers, but this TVM cannot compile it: {cause}"
        raise Unsupported("cannot_build", reason)

    def _compile(self, program: LoweredTemplate, target: Any) -> Any:
        """Most templates give the same program whether or not they are being tuned."""
        if self._last_build:
            last_target, lowered, module = self._last_build
            if last_target == str(target) and tvm.ir.structural_equal(lowered, program.module):
                return module
        module = program.build(target)
        self._last_build = str(target), program.module, module
        return module

    def _execute(
        self, module: Any, program: LoweredTemplate, site: Any, folder: Path
    ) -> dict[str, Any]:
        device = TvmDevice(site["rpc"], site["kind"])
        counters = _start_vta(device) if device.kind == "ext_dev" else None
        arguments = _arguments(program, device, folder)
        *_, output = self._call(device.load(module), arguments, device, site["evidence"])
        np.save(folder / "output.npy", output)
        return json.loads(counters()) if counters else {}

    def _call(
        self, module: Any, arguments: list[Argument], device: TvmDevice, evidence: str | None
    ) -> list[Any]:
        """Run the kernel once, and give what each argument then holds."""
        # Fetching the function is what makes LLVM generate its code, which is no part of the run.
        kernel = module["kernel"]
        try:
            with running(evidence):
                kernel(*(argument.tensor for argument in arguments))
                device.handle.sync()
                inspected = [argument.inspect() for argument in arguments]
        except RuntimeError as error:
            raise _run_failure(error, device, evidence) from None
        if any(damage for _, damage in inspected):
            raise RecordFailed("stray_write", evidence, "the kernel wrote outside its buffers")
        return [contents for contents, _ in inspected]


def _target(site: Any) -> Any:
    if site["host"]:
        return tvm.target.Target(site["target"], site["host"])
    return tvm.target.Target(site["target"])


def _pass_contexts(task: TemplateTask) -> Iterator[Any]:
    """The settings to build under, in the order to try them."""
    if task.is_vta:
        import vta

        # VTA's passes match patterns that this one breaks up. VTA's own tests turn it off too.
        yield vta.build_config(disabled_pass={_SUBEXPRESSIONS})
    else:
        yield tvm.transform.PassContext()
        # A new LLVM refuses the debug information that TVM emits for a shared vector value.
        yield tvm.transform.PassContext(disabled_pass={_SUBEXPRESSIONS})


def _start_vta(device: TvmDevice) -> Any:
    """Clear the simulator's counters, and return the function that reads them. A board has none."""
    if device.session is None:
        from vta.testing import simulator

        if not simulator.enabled():
            raise Unsupported("no_device", "this TVM has no VTA simulator; name a board with --rpc")
    clear = device.function("vta.simulator.profiler_clear")
    if clear:
        clear()
    return device.function("vta.simulator.profiler_status")


def _shape(tensor: Any) -> list[int]:
    return [int(extent) for extent in tensor.shape]


def _arguments(program: LoweredTemplate, device: TvmDevice, folder: Path) -> list[Argument]:
    inputs = {name: np.load(folder / f"{name}.npy") for name in program.input_names}
    dtype = np.dtype(str(program.output.dtype))
    # A cell that is never written keeps a value that no reference has: NaN, or -1.
    blank = np.full(_shape(program.output), np.nan if dtype.kind == "f" else -1).astype(dtype)
    arguments = [Argument(name, array, device) for name, array in inputs.items()]
    return [*arguments, Argument("output", blank, device, writable=True)]


def _run_failure(error: RuntimeError, device: TvmDevice, evidence: str | None) -> Refusal:
    text, reason = str(error), f"the kernel failed as it ran: {summary(error)}"
    if device.kind == "ext_dev" and "runtime.cc" in text:
        reason = f"VTA's runtime refuses it: {summary(error)}"
        return RecordFailed("hardware_rule", evidence, reason)
    lack = f"{device.name} cannot run the kernel: {summary(error)}"
    if any(sign in text for sign in _NO_MEMORY):
        return Unsupported("out_of_memory", lack)
    if "Symbols not found" in text:
        return Unsupported("not_installed", lack)
    if any(sign in text for sign in _LAUNCH_ERRORS):
        reason = f"the device refuses the launch: {summary(error)}"
        return RecordFailed("device_limit", evidence, reason, metrics={"device_limit": True})
    if any(sign in text for sign in _ACCESS_ERRORS):
        return RecordFailed("run_failed", evidence, reason)
    # A lost connection or a full device looks no different from a crash, so this proves nothing.
    return RecordFailed("run_failed", None, reason)
