"""What a device can do. The compiler sees a GPU only through this."""

from dataclasses import dataclass

from pumice.core.dtypes import DType

MOST_BYTES = 4 * 2**32 - 256
"""In one buffer: kernels number the words of their scratch memory in 32 bits."""


@dataclass(frozen=True)
class MatrixShape:
    """A product of `rows x depth` by `depth x columns` that a subgroup of `threads` computes.

    Operands are float16, and sums float32.
    """

    rows: int
    columns: int
    depth: int
    threads: int


@dataclass(frozen=True)
class Features:
    dtypes: frozenset[DType]
    """The types that kernels can load, store and compute with."""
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
    multiprocessors: int
    unified_memory: bool
    """Whether kernels read host memory at full speed, so that nothing needs staging."""
    emulated: frozenset[DType] = frozenset()
    """Those of `dtypes` that the device lacks, and kernels make of 32-bit words."""
    strict_floats: frozenset[DType] = frozenset()
    """The float types for which the driver can be told to preserve NaN, infinities and -0."""
    rounds_halves: bool = False
    """Whether the driver can be told to round float16 to nearest. Some truncate unless told."""
    subgroup_size: int = 0
    """The size that pipelines pin. It is 0 where the driver cannot pin one."""
    subgroup_matrix: MatrixShape | None = None
    matrix_pieces: DType | None = None
    """bfloat16, if subgroup matrices take it. Two of those stand for one float32 operand."""
    warpgroup_bytes: int = 0
    """The shared memory of a kernel that multiplies on warpgroups, where there are those."""
    wide_atomics: bool = False
    """Whether 64-bit integers have atomics, in buffers and in shared memory."""
    float_atomics: bool = False
    """Whether float32 is added to a buffer in one atomic step."""
    unrolls: bool = True
    """Whether hot loops are unrolled. A software driver takes seconds to compile one that is."""
    checks_indices: bool = False
    """Whether each index is clamped, after which a driver cannot merge neighbouring loads."""
    far: bool = False
    """Whether indices reach past 2 GiB. The compiler sets it for the kernels that need that."""
