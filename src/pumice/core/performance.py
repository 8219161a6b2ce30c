"""How fast a device is. It steers the choice among kernels that the device can all run."""

from dataclasses import dataclass

_EMULATED_DOUBLE = 400  # the instructions that stand for one operation


@dataclass(frozen=True)
class Performance:
    """Rates are multiply-adds a clock on one core, at their peak."""

    architecture: str
    cores: int
    """NVIDIA's multiprocessors, AMD's compute units, Intel's Xe cores."""
    clock: float
    bandwidth: float
    """Of memory, in bytes a second."""
    fp32: float
    """The rate of float32."""
    fp64: float
    fp16: float
    """The rate of float16 operands with float32 sums, without matrices."""
    matrices: float
    """The same on subgroup matrices. It is 0 where those are slower than registers."""
    subgroup_size: int
    """The size at which a thread has the most registers."""
    registers: int
    """The 32-bit registers that a thread can use, and leave room for other subgroups."""
    shared_bytes: int
    """Of one core, for all the workgroups on it."""
    dispatch: int = 4500
    """The clocks that one more dispatch takes, with its barrier."""
    matrix_registers: float = 1
    """Those that one sum on matrices takes, with its share of copies."""
    spills: int = 32
    """A kernel that keeps more of its registers in memory gives way to another."""
    unrolled: int = 1 << 16
    """The most multiply-adds that a hot loop is unrolled to."""
    packs_float16: bool = False
    """Whether arithmetic takes float16 as it is. Otherwise each use costs a conversion."""

    def rate(self, *, doubles: bool = False, emulated: bool = False) -> float:
        """Operations a second, on all cores."""
        own = self.fp32 / _EMULATED_DOUBLE if emulated else self.fp64 or self.fp32
        return (own if doubles else self.fp32) * self.cores * self.clock
