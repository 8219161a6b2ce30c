"""The options of a session and of a run. Most tune onnxruntime, and mean nothing to Pumice."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from enum import IntEnum
from types import ModuleType
from typing import Any, TypeAlias

from pumice.onnxruntime import errors

_Call: TypeAlias = tuple[str, tuple[Any, ...]]

_CHANGES_RESULTS = {
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_initializer",
    "register_custom_ops_library",
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    """Calls are only noted: the model, which comes later, decides who has to honour them."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _calls: list[_Call] = field(default_factory=list, init=False, repr=False)
    _providers: list[tuple[str, Any]] = field(default_factory=list, init=False, repr=False)

    def _note(self, method: str, *arguments: Any) -> None:
        self._calls.append((method, arguments))

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._note("add_session_config_entry", key, value)

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(dict(noted(self, "add_session_config_entry")), key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._note("add_free_dimension_override_by_name", name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._note("add_free_dimension_override_by_denotation", denotation, size)

    def add_provider(self, name: str, options: dict[str, str], /) -> None:
        self._providers.append((name, dict(options)))

    def add_provider_for_devices(self, devices: Any, options: dict[str, str], /) -> None:
        pass

    def set_provider_selection_policy(self, policy: Any, /) -> None:
        pass

    def add_initializer(self, name: str, value: Any, /) -> None:
        self._note("add_initializer", name, value)

    def add_external_initializers(self, names: list[str], values: list[Any], /) -> None:
        self._note("add_external_initializers", names, values)

    def add_external_initializers_from_files_in_memory(
        self, names: list[str], buffers: list[Any], lengths: list[int], /
    ) -> None:
        self._note("add_external_initializers_from_files_in_memory", names, buffers, lengths)

    def register_custom_ops_library(self, path: str, /) -> None:
        self._note("register_custom_ops_library", path)


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    """Another thread may set `terminate`, which stops the runs that were given these options."""

    _real: list[Any] = field(default_factory=list, init=False, repr=False)
    """The options of the runs under way in the real onnxruntime."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name == "terminate" and value:
            for clone in list(getattr(self, "_real", ())):  # a copy may get `terminate` first
                clone.terminate = True

    def _require_running(self) -> None:
        if self.terminate:
            raise errors.Fail("the run was stopped by RunOptions.terminate")

    @contextmanager
    def _for_real(self, real: ModuleType) -> Iterator[Any]:
        self._real.append(clone := real.RunOptions())
        try:
            self._require_running()
            yield clone
        finally:
            self._real.remove(clone)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any, /) -> None:
        raise errors.NotImplemented("RunOptions.add_active_adapter is not supported")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise errors.NotFound(f"the options have no entry {key!r}")
    return entries[key]


def noted(options: SessionOptions, method: str) -> list[Any]:
    return [arguments for name, arguments in options._calls if name == method]


def require_supported(options: SessionOptions) -> None:
    for method, _ in options._calls:
        if method in _CHANGES_RESULTS:
            raise errors.NotImplemented(f"SessionOptions.{method} is not supported")


def for_real(options: SessionOptions, real: ModuleType) -> tuple[Any, object]:
    """The same for the real onnxruntime, and what must outlive its session, which borrows it."""

    def convert(item: Any) -> Any:
        if isinstance(item, list):
            return [convert(element) for element in item]
        if isinstance(item, IntEnum):
            return getattr(real, type(item).__name__)(item.value)
        return real.OrtValue.ortvalue_from_numpy(item.numpy()) if hasattr(item, "numpy") else item

    result, defaults = real.SessionOptions(), SessionOptions()
    for name in (entry.name for entry in fields(options) if entry.init):
        if getattr(options, name) != getattr(defaults, name):  # older releases lack some
            setattr(result, name, convert(getattr(options, name)))
    calls = [(method, convert(list(arguments))) for method, arguments in options._calls]
    for method, arguments in calls:
        getattr(result, method)(*arguments)
    return result, calls
