"""The template that runs each kind of work on a CPU."""

from collections.abc import Callable
from typing import Any

from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.cpu.attention import CpuAttention
from pumice.kernels.cpu.depthwise import CpuDepthwise
from pumice.kernels.cpu.fourier import CpuFft
from pumice.kernels.cpu.map import CpuAccumulation, CpuLoop, CpuMap
from pumice.kernels.cpu.matmul import CpuMatmul
from pumice.kernels.cpu.matvec import CpuMatvec
from pumice.kernels.cpu.rows import CpuRows
from pumice.kernels.cpu.scan import CpuScan
from pumice.kernels.cpu.sort import CpuSort
from pumice.kernels.depthwise import DepthwiseTemplate
from pumice.kernels.fourier import FftTemplate
from pumice.kernels.map import MapTemplate
from pumice.kernels.matmul.matvec import MatvecTemplate
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.recurrence import LoopTemplate
from pumice.kernels.rows import RowsTemplate
from pumice.kernels.scan import ScanTemplate
from pumice.kernels.sort import SortTemplate
from pumice.kernels.template import Template

_TEMPLATES: dict[type, Callable[[Any], Template]] = {
    DepthwiseTemplate: CpuDepthwise,
    FftTemplate: CpuFft,
    FlashAttentionTemplate: CpuAttention,
    LoopTemplate: CpuLoop,
    MapTemplate: CpuMap,
    MatmulTemplate: CpuMatmul,
    MatvecTemplate: CpuMatvec,
    RowsTemplate: CpuRows,
    ScanTemplate: CpuScan,
    SortTemplate: CpuSort,
}


def for_cpu(template: Template) -> Template:
    """A user's kernel stays as it is."""
    if isinstance(template, MapTemplate) and template.accumulates:
        return CpuAccumulation(template)
    return _TEMPLATES[type(template)](template) if type(template) in _TEMPLATES else template
