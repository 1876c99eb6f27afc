"""The tile of sums that suits a CPU's vector registers.

The inner loop of a convolution or a matrix product keeps a block of channels for each of several
positions in registers. In one step it loads the block's weights, broadcasts one input for each
position, and adds their products to the sums.
"""

from typing import NamedTuple

from tophub_server.core.integers import divisors
from tophub_server.core.targets.processors import Processor

SUMS_IN_FLIGHT = 8
"""Two multiply-add units with a latency of four cycles are idle with fewer independent sums."""
_WEIGHT_LOAD = 3
"""What loading a weight costs beside an input, since weights leave the nearest cache."""


class Tile(NamedTuple):
    channels: int
    positions: int


def vectors_in(cpu: Processor, channels: int) -> int:
    return -(-channels // cpu.lanes())


def room_for_positions(cpu: Processor, channels: int) -> int:
    """How many positions fit beside the weights, an input and a spare register.

    One more makes the sums spill to memory: on AVX2, 16 × 7 runs at under half the rate of 16 × 4.
    """
    vectors = vectors_in(cpu, channels)
    return max(1, (cpu.vectors.registers - 2 - vectors) // vectors)


def time_per_sum(cpu: Processor, tile: Tile) -> float:
    """A relative time for one sum, which is bound by arithmetic, by loads or by latency."""
    vectors = vectors_in(cpu, tile.channels)
    loads = _WEIGHT_LOAD * vectors + tile.positions
    step = max(vectors * tile.positions, loads, SUMS_IN_FLIGHT)
    # A block that ends within a vector is loaded and stored in pieces.
    pieces = 1.25 if tile.channels % cpu.lanes() else 1
    return pieces * step / (tile.channels * tile.positions)


def channel_blocks(cpu: Processor, channels: int) -> list[int]:
    """Blocks of up to one vector, or of two or four. LLVM's code for 20 is much slower."""
    whole = [vectors * cpu.lanes() for vectors in (2, 4)]
    return [*divisors(channels, cpu.lanes()), *(block for block in whole if channels % block == 0)]


def best_tile(cpu: Processor, channels: int, positions: int, block: int | None = None) -> Tile:
    """The fastest tile that divides both extents. `block` fixes its channels."""
    blocks = [block] if block else channel_blocks(cpu, channels)
    tiles = [Tile(b, p) for b in blocks for p in divisors(positions, room_for_positions(cpu, b))]

    def rank(tile: Tile) -> tuple[float, int]:
        # Layers with different blocks need a change of layout between them, so favour one size.
        unusual = 1 if tile.channels == 2 * cpu.lanes() else 1.15
        return round(unusual * time_per_sum(cpu, tile), 9), tile.channels * tile.positions

    return min(tiles, key=rank)
