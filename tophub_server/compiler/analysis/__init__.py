"""The one reading of a function, from which rules, ports and descriptions start."""

from functools import cached_property
from typing import Any

import tvm

from tophub_server.compiler import traces
from tophub_server.compiler.analysis import descriptions
from tophub_server.compiler.analysis.blocks import Block, inline_cheap, is_plain
from tophub_server.compiler.analysis.convolution import Recognised, convolution_of
from tophub_server.compiler.analysis.nest import Nest, nest_of
from tophub_server.compiler.analysis.product import Product, product_of
from tophub_server.core.records.keys import Key


class Analysis:
    """What the function `main` of a module is. Each answer is None where it does not apply."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @cached_property
    def blocks(self) -> list[Block] | None:
        """The stages that are worth a buffer, if the function is static nests of plain loops."""
        if not is_plain(self._module["main"]):
            return None
        try:
            return inline_cheap(tvm.s_tir.Schedule(self._module, error_render_level="none"))
        except traces.TVM_ERRORS:
            return None

    @cached_property
    def nest(self) -> Nest | None:
        """The roles of its one reduction's axes, by which that is tiled."""
        return None if self.blocks is None else nest_of(self.blocks)

    @cached_property
    def product(self) -> Product | None:
        return product_of(self._module["main"])

    @cached_property
    def convolution(self) -> Recognised | None:
        return convolution_of(self.product) if self.product else None

    @cached_property
    def described(self) -> Key | None:
        """A key of the template `FAMILY.meta_schedule`, if it is an operator of a known family."""
        if self.convolution:
            return descriptions.of_convolution(self.convolution)
        return descriptions.of_matrix_product(self.product) if self.product else None
