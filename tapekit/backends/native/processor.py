"""What the shape of a kernel depends on, of the processor that runs it."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from llvmlite import binding


class Processor(NamedTuple):
    name: str
    features: str
    """As LLVM writes them."""

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def lanes(self) -> int:
        """The doubles that a loop takes at once. Four may need two registers."""
        return 8 if self.has("avx512f") else 4

    @property
    def registers(self) -> int:
        """For vectors of that many lanes."""
        return 32 if self.has("avx512f") else 16 if self.has("avx") or self.has("neon") else 8

    @property
    def masks_loads(self) -> bool:
        """Whether a load of some lanes costs about as much as one of all."""
        return self.has("avx2")

    @property
    def widest_stride(self) -> int:
        """Up to here, entries at even distances are moved as whole vectors with gaps."""
        return 4 if self.has("avx512f") else 1


@cache
def processor() -> Processor:
    return Processor(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
