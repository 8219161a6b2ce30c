"""What a device can do. The compiler sees a device only through this."""

from dataclasses import dataclass, replace

from pumice.core.dtypes import DType
from pumice.core.performance import Performance

MOST_BYTES = 4 * 2**32 - 256
"""In one buffer: kernels number the words of their scratch memory in 32 bits."""


@dataclass(frozen=True)
class MatrixShape:
    """A matmul of `rows x k_size` by `k_size x columns` that a subgroup of `threads` computes.

    Operands are float16, and sums float32.
    """

    rows: int
    columns: int
    k_size: int
    threads: int
    byte_k_size: int = 0
    """That for operands of int8, whose sums are int32. It is 0 where there are none."""
    converts: bool = False
    """Whether sums become a left operand without a trip through shared memory."""
    in_quads: bool = False
    """Whether sums are known to lie as in PTX, where four neighbouring threads share a row."""


@dataclass(frozen=True)
class Processor:
    """A CPU, by LLVM's names."""

    triple: str
    name: str
    flags: frozenset[str]
    lacks: frozenset[str] = frozenset()
    """Flags that its name may imply."""

    @property
    def key(self) -> str:
        return str([self.triple, self.name, sorted(self.flags), sorted(self.lacks)])

    @property
    def is_arm(self) -> bool:
        return "neon" in self.flags

    @property
    def has_masks(self) -> bool:
        return self.flags >= {"avx512bw", "avx512dq", "avx512vl"}

    @property
    def lanes(self) -> int:
        """The floats in a vector. On Arm that is a pair of registers."""
        return 16 if self.has_masks else 8

    @property
    def registers(self) -> int:
        """Counted in such vectors."""
        return 32 if self.has_masks else 16

    @property
    def unsigned_dots(self) -> bool:
        """Whether its instruction for dot products wants the left bytes unsigned."""
        return ("avx512vnni" if self.has_masks else "avxvnni") in self.flags


@dataclass(frozen=True)
class Features:
    performance: Performance
    max_threads: int
    """Threads in one workgroup."""
    max_groups: int
    """Workgroups along one axis of a dispatch."""
    shared_bytes: int
    argument_bytes: int
    """Arguments that travel in the command itself. Longer lists go through a buffer."""
    max_bindings: int
    """Buffers that one kernel may touch."""
    max_allocation: int
    unified_memory: bool
    """Whether kernels read host memory at full speed, so that nothing needs staging."""
    emulated: frozenset[DType] = frozenset()
    """The dtypes that the device lacks, and kernels make of 32-bit words."""
    strict_floats: frozenset[DType] = frozenset()
    """The float types for which the driver can be told to preserve NaN, infinities and -0."""
    rounds_float16: bool = False
    """Whether the driver can be told to round float16 to nearest. Some truncate unless told."""
    rounds_unsigned: bool = True
    """Whether a uint32 of 2**31 or more becomes the nearest float32."""
    subgroup_size: int = 0
    """The size that pipelines pin. It is 0 where the driver cannot pin one."""
    max_subgroups: int = 1024
    """In one workgroup."""
    subgroup_matrix: MatrixShape | None = None
    limb_dtype: DType | None = None
    """bfloat16, if subgroup matrices take it. Two of those stand for one float32 operand."""
    warpgroup_bytes: int = 0
    """The shared memory of a kernel that multiplies on warpgroups, where there are those."""
    wide_atomics: bool = False
    """Whether 64-bit integers have atomics, in buffers and in shared memory."""
    float_atomics: bool = False
    """Whether float32 is added to a buffer in one atomic step."""
    half_dots: bool = False
    """Whether one instruction adds the dot product of two pairs of float16 to a float32."""
    byte_dots: bool = False
    """The same for two runs of four int8, and an int32."""
    subgroup_barriers: bool = True
    """Without them, a subgroup's threads run in lockstep, and a fence does as well."""
    checks_indices: bool = False
    """Whether each index is clamped, after which a driver cannot merge neighbouring loads."""
    far: bool = False
    """Whether indices reach past 2 GiB. The compiler sets it for the kernels that need that."""
    processor: Processor | None = None
    """Only for a CPU."""

    @property
    def lanes(self) -> int:
        """On a CPU, the threads of a template's workgroup, which are one vector. 0 on a GPU."""
        return self.processor.lanes if self.processor else 0

    def __hash__(self) -> int:
        """It is the key of caches that each new shape asks."""
        return hash((self.performance.architecture, self.performance.cores, self.far))

    def for_workgroup(self, threads: int) -> "Features":
        """With subgroups wide enough for that many threads. Matrices need the usual ones."""
        if not 0 < self.subgroup_size * self.max_subgroups < min(threads, self.max_threads):
            return self
        size = 2 * self.subgroup_size
        wider = replace(self, subgroup_size=size, subgroup_matrix=None, limb_dtype=None)
        return wider.for_workgroup(threads)
