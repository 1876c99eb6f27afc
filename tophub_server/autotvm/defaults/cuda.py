"""Fits the nearest stored GPU schedule to another shape and device.

Every tile divides its axis, so the launch is known exactly without TVM. The search starts from
the stored factors, and changes one at a time until the launch is within cautious limits.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tophub_server.autotvm.defaults import Suggestion, nearest_config, with_known_batch
from tophub_server.core.integers import divisors
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.signatures import Signature, Tensor
from tophub_server.core.records import Config, Knob, UnusableConfig
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets import Target, launches
from tophub_server.core.targets.gpu_limits import (
    CUDA_KINDS,
    KIB,
    GpuLimits,
    block_registers,
    exceeded_limits,
    known_limits,
    limits_of,
)
from tophub_server.core.targets.launches import Launch

_LARGEST_FACTOR = 1024
_MOST_OUTPUTS_A_THREAD = 64
_WARP = 32
_UNROLL_STEPS = range(1501)

# With nothing stored: virtual threads, threads and inner loop of each axis, and steps of each sum.
_USUAL = {
    "tile_f": (1, 8, 2),
    "tile_y": (1, 4, 1),
    "tile_x": (1, 8, 2),
    "tile_rc": (8,),
    "tile_ry": (3,),
    "tile_rx": (3,),
}

_Factors = dict[str, tuple[int, ...]]
"""For each split, all its factors but the first."""


@dataclass(frozen=True, slots=True)
class _Split:
    length: int
    sizes: tuple[int, ...]
    """What its factors may multiply to."""
    wanted: tuple[int, ...]

    def closest(self) -> tuple[int, ...]:
        """Threads matter most, so they are fitted first."""
        factors = [1] * len(self.wanted)
        for position in sorted(range(len(factors)), key=lambda position: position != 1):
            wanted = self.wanted[position]
            choices = self.choices(factors, position)
            factors[position] = min(choices, key=lambda size: _distance(size, wanted))
        return tuple(factors)

    def choices(self, factors: Sequence[int], position: int) -> list[int]:
        others = math.prod(factors) // factors[position]
        return [size // others for size in self.sizes if size % others == 0]

    def neighbours(self, factors: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for position, factor in enumerate(factors):
            choices = self.choices(factors, position)
            at = choices.index(factor)
            for choice in choices[max(0, at - 1) : at] + choices[at + 1 : at + 2]:
                yield (*factors[:position], choice, *factors[position + 1 :])


@dataclass(frozen=True, slots=True)
class _Search:
    template: str
    conv: Convolution
    device: GpuLimits
    splits: dict[str, _Split]
    other_knobs: tuple[Knob, ...]

    def best(self) -> _Factors:
        factors = {name: split.closest() for name, split in self.splits.items()}
        cost = self._cost(factors)
        while True:
            moves = [
                {**factors, name: neighbour}
                for name, split in self.splits.items()
                for neighbour in split.neighbours(factors[name])
            ]
            costs = [self._cost(move) for move in moves]
            if not moves or min(costs) >= cost:
                return factors
            cost = min(costs)
            factors = moves[costs.index(cost)]

    def avoiding_faults(self, asked: Signature, factors: _Factors) -> _Factors:
        """If TVM's template would compute it wrongly, the best other `tile_x` that fits, if any."""
        if not BUILTIN.template_fault(asked, self.config(factors)):
            return factors
        sizes = self.splits["tile_x"].sizes
        small = [size for size in sizes if size <= _WARP]
        tiles = (tile for tile in product(small, repeat=3) if math.prod(tile) in sizes)
        others = sorted(({**factors, "tile_x": tile} for tile in tiles), key=self._cost)
        fitting = (other for other in others if not self._cost(other)[0])
        safe = (other for other in fitting if not BUILTIN.template_fault(asked, self.config(other)))
        return next(safe, factors)

    def config(self, factors: _Factors) -> Config:
        knobs = [
            Knob(name, "sp", (self.splits[name].length // math.prod(inner), *inner))
            for name, inner in factors.items()
        ]
        return Config((*knobs, *self.other_knobs))

    def launch(self, factors: _Factors) -> Launch:
        """The launch, with registers guessed high: each sum, an operand for it, addresses."""
        launch = launches.PLANS[self.template](self.conv, self.config(factors))
        return replace(launch, registers=2 * _outputs_a_thread(factors) + 32)

    def _cost(self, factors: _Factors) -> tuple[float, float]:
        """How far the launch is over its limits, then how far from what was wanted."""
        launch, device = self.launch(factors), self.device
        uses = [
            (launch.threads, device.threads),
            (launch.shared_bytes, device.shared_bytes),
            (block_registers(launch.threads, launch.registers or 0), device.registers or math.inf),
            (_outputs_a_thread(factors), _MOST_OUTPUTS_A_THREAD),
            *zip(launch.block, device.block, strict=True),
            *zip(launch.grid, device.grid, strict=True),
        ]
        excess = sum(math.log(used / limit) for used, limit in uses if used > limit)
        distance = sum(
            _distance(factor, wanted)
            for name, split in self.splits.items()
            for factor, wanted in zip(factors[name], split.wanted, strict=True)
        )
        idle_lanes = _distance(min(launch.threads, _WARP), _WARP)
        return excess, distance + 2 * idle_lanes


def adapt(
    asked: Signature, target: Target, nearest: Sequence[tuple[Signature, Config]]
) -> Suggestion | None:
    """Fit a CUDA config to an operator; `None` for another template, or an unknown shape."""
    if asked.template not in launches.PLANS or asked.family == "unknown":
        return None
    conv = Convolution.of(with_known_batch(asked))
    if not launches.is_plain(conv):
        return None
    if asked.template == launches.WINOGRAD and (refusal := launches.winograd_refusal(conv)):
        return Suggestion(None, refusal)
    stored, donor = nearest_config(asked, nearest)
    device = _cautious_limits(target)
    splits = _splits(asked.template, conv, donor)
    search = _Search(asked.template, conv, device, splits, _choices(asked.template, target, donor))
    factors = search.avoiding_faults(asked, search.best())
    launch = search.launch(factors)
    if faults := list(exceeded_limits(launch, device)):
        return Suggestion(None, f"no tiling that divides the axes fits: {'; '.join(faults)}")
    start = "the template's usual tiles"
    if stored is not None:
        data, kernel = (Tensor.of(stored[name]).shape for name in ("data", "kernel"))
        start = f"the schedule stored for data {list(data)} and kernel {list(kernel)}"
    return Suggestion(
        search.config(factors),
        f"{start}, fitted to this shape and to the limits of {device.name}: {launch.threads:,} "
        f"threads and {launch.shared_bytes:,} bytes of shared memory a block",
    )


def _cautious_limits(target: Target) -> GpuLimits:
    """Where the device is unknown, those of the least able one of its kind."""
    device = limits_of(target)
    if target.kind in CUDA_KINDS:
        least = min(32 * KIB, device.registers or 32 * KIB)
        return device if known_limits(target) else replace(device, registers=least)
    # Drivers of other kinds may offer less than the hardware has. TVM assumes these figures too.
    return replace(
        device,
        threads=min(device.threads, 256),
        shared_bytes=min(device.shared_bytes, 16 * KIB),
        block=(256, 256, 64),
        grid=(65_535,) * 3,
    )


def _splits(template: str, conv: Convolution, donor: Config) -> dict[str, _Split]:
    lengths = launches.tiled_axes(template, conv)
    # A block that straddled two groups would stage the inputs of both.
    within = {"tile_b": 1, "tile_n": 1}
    if conv.transposed or (template == launches.DEPTHWISE and conv.kernel.shape[1] > 1):
        within["tile_f"] = conv.kernel.shape[1]
    splits = {
        name: _split(name, length, within.get(name, length), 4, donor)
        for name, length in lengths.items()
    }
    for name, length in _summed_axes(template, conv).items():
        splits[name] = _split(name, length, length, 3 if conv.transposed else 2, donor)
    return splits


def _summed_axes(template: str, conv: Convolution) -> dict[str, int]:
    channels = {"tile_rc": conv.data.shape[1] // conv.groups}
    if template == launches.DIRECT:
        return {**channels, "tile_ry": conv.kernel_size[0], "tile_rx": conv.kernel_size[1]}
    return {} if template == launches.DEPTHWISE else channels


def _split(name: str, length: int, within: int, parts: int, donor: Config) -> _Split:
    try:
        wanted = tuple(min(size, _LARGEST_FACTOR) for size in donor.inner_factors(name, parts))
    except UnusableConfig:
        wanted = (1, 1, 1, *_USUAL.get(name, ()))[1 - parts :]
    return _Split(length, tuple(divisors(within, _LARGEST_FACTOR)), wanted)


def _choices(template: str, target: Target, donor: Config) -> tuple[Knob, ...]:
    steps = donor.get("auto_unroll_max_step")
    # For these two kinds the templates offer nothing else.
    explicit = target.kind in ("nvptx", "rocm") or donor.get("unroll_explicit") == 1
    knobs = (
        Knob("auto_unroll_max_step", "ot", int(steps) if steps in _UNROLL_STEPS else 512),
        Knob("unroll_explicit", "ot", int(explicit)),
    )
    return (*knobs, Knob("fuse_yx", "ot", 0)) if template == launches.TRANSPOSED_2D else knobs


def _outputs_a_thread(factors: _Factors) -> int:
    return math.prod(inner[0] * inner[2] for inner in factors.values() if len(inner) == 3)


def _distance(size: int, wanted: int) -> float:
    return abs(math.log(size / wanted))
