"""onnxruntime's `InferenceSession`, over a session of Pumice or one of the real onnxruntime."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import pumice.onnx
from pumice.core import stopping
from pumice.onnx.descriptions import BoundOutput, Metadata, NodeArg
from pumice.onnxruntime import errors, options, routing
from pumice.onnxruntime.binding import IOBinding
from pumice.onnxruntime.options import RunOptions, SessionOptions
from pumice.onnxruntime.providers import (
    CPU,
    Chosen,
    ProviderOptions,
    Providers,
    chosen,
    device_id,
    reported,
)
from pumice.onnxruntime.routing import settings
from pumice.onnxruntime.values import OrtValue
from pumice.runtime import discovery
from pumice.runtime.arrays import DeviceArray, wait_for


class InferenceSession:
    """Programs subclass this, so its attributes have the names that onnxruntime's have."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        source = path_or_bytes
        if isinstance(source, os.PathLike):
            source = os.fspath(source)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = None if isinstance(source, str) else source
        self._sess_options: SessionOptions = (
            _checked(sess_options, SessionOptions) or SessionOptions()
        )
        named = chosen(
            providers or self._sess_options._providers, provider_options if providers else None
        )
        real = routing.real_for(self._model_path)
        try:
            if real:
                self._sess, self._borrowed = _open_real(
                    real, source, self._sess_options, named, kwargs
                )
            else:
                self._sess = _open(source, self._sess_options, routing.device_for(device_id(named)))
        except Exception as error:
            self.__fail(error, is_ours=not real)
        self.__report(named)

    @property
    def __is_ours(self) -> bool:
        return isinstance(self._sess, pumice.onnx.InferenceSession)

    def __report(self, named: Chosen) -> None:
        self._provider_options = reported(named, self._sess.device.id if self.__is_ours else None)
        self._providers = list(self._provider_options)

    def __fail(self, error: Exception, *, is_ours: bool) -> NoReturn:
        if (kind := errors.counterpart(error)) is None:
            raise error
        message = str(error)
        if is_ours and issubclass(kind, errors.NotImplemented | errors.InvalidGraph):
            message = f"{message.rstrip('.')}. {routing.way_out(self._model_path)}"
        raise kind(message) from error.__cause__

    def __describe(self, arguments: Sequence[Any]) -> list[NodeArg]:
        fixed = dict(options.noted(self._sess_options, "add_free_dimension_override_by_name"))
        return [NodeArg(x.name, x.type, [fixed.get(n, n) for n in x.shape]) for x in arguments]

    def get_inputs(self) -> list[NodeArg]:
        return self.__describe(self._sess.get_inputs())

    def get_outputs(self) -> list[NodeArg]:
        return self.__describe(self._sess.get_outputs())

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self.__describe(self._sess.get_overridable_initializers())

    def get_modelmeta(self) -> Metadata:
        metadata: Metadata = self._sess.get_modelmeta()
        return metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> Chosen:
        return self._provider_options

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        named = chosen(providers, provider_options)
        if self.__is_ours:
            self.__move(device_id(named))
        elif real := routing.real():
            self._sess.set_providers(_available(named, real))
        self.__report(named)

    def __move(self, card: str | None) -> None:
        """As in onnxruntime, the model is opened again."""
        device = routing.device_for(card)
        if card is not None and discovery.resolve(device).id != self._sess.device.id:
            source = self._model_path or self._model_bytes or b""
            try:
                self._sess = _open(source, self._sess_options, device)
            except Exception as error:
                self.__fail(error, is_ours=True)

    def disable_fallback(self) -> None:
        """A session never falls back to another device."""

    def enable_fallback(self) -> None:
        """See `disable_fallback`."""

    def end_profiling(self) -> str:
        """The profile's path, which is empty where none was written."""
        return "" if self.__is_ours else str(self._sess.end_profiling())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(x) for x in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback` gets the outputs, `user_data`, and the message of an error or else ""."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, message = self._run(output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise errors.InvalidArgument("the binding belongs to another session")
        iobinding._run(run_options)

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: RunOptions | None,
        on_device: Sequence[str] = (),
        bound: Sequence[BoundOutput] = (),
    ) -> list[Any]:
        checked = _checked(run_options, RunOptions)
        is_ours = self.__is_ours
        if isinstance(feed, Mapping):  # as in onnxruntime, None leaves an input out
            feed = {name: _unwrapped(x, is_ours) for name, x in feed.items() if x is not None}
        try:
            if checked is None:
                return self.__run(names, feed, on_device, bound)
            if not is_ours:
                with checked._for_real(routing.real()) as clone:
                    return list(self._sess.run(names, feed, clone))
            checked._require_running()
            with stopping.checking(checked._require_running):
                return self.__run(names, feed, on_device, bound)
        except Exception as error:
            self.__fail(error, is_ours=is_ours)

    def __run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        on_device: Sequence[str],
        bound: Sequence[BoundOutput],
    ) -> list[Any]:
        """It waits, as onnxruntime does, so that an error is raised here."""
        if not (names and on_device and self.__is_ours):
            return list(self._sess.run(names, feed))
        if any(x.input for x in bound) and (results := self._sess._run_over(names, feed, bound)):
            pairs = zip(names, results, strict=True)
            results = [x if name in on_device else x.numpy() for name, x in pairs]
        else:
            download = [name for name in names if name not in on_device]
            results = self._sess.run_on_device(names, feed, download=download)
        wait_for(results)
        return list(results)


def _checked(given: Any, kind: type) -> Any:
    if given is None or isinstance(given, kind):
        return given
    found = f"{type(given).__module__}.{type(given).__name__}"
    raise errors.InvalidArgument(f"options must be pumice.onnxruntime.{kind.__name__}, got {found}")


def _unwrapped(given: Any, may_stay: bool) -> Any:
    data = given._data if isinstance(given, OrtValue) else given
    return data.numpy() if isinstance(data, DeviceArray) and not may_stay else data


def _open(source: str | bytes, given: SessionOptions, device: str) -> Any:
    options.require_supported(given)
    session = pumice.onnx.InferenceSession(
        source,
        device=device,
        precision=settings.precision,
        seed=settings.seed,
        threads=int(given.intra_op_num_threads) if given.intra_op_num_threads > 0 else None,
    )
    if given.optimized_model_filepath:
        if real := routing.real():  # only it can write the file, which its tools read back
            _open_real(real, source, given, {}, {})
        else:
            warnings.warn("Pumice writes no file for optimized_model_filepath", stacklevel=3)
    if given.enable_profiling:
        warnings.warn("Pumice writes no file for enable_profiling", stacklevel=3)
    return session


def _open_real(
    real: ModuleType,
    source: str | bytes,
    given: SessionOptions,
    named: Chosen,
    keywords: Mapping[str, Any],
) -> tuple[Any, object]:
    if settings.seed is not None:
        real.set_seed(settings.seed)
    if settings.log_severity is not None:
        real.set_default_logger_severity(settings.log_severity)
    converted, borrowed = options.for_real(given, real)
    return real.InferenceSession(source, converted, _available(named, real), **keywords), borrowed


def _available(named: Chosen, real: ModuleType) -> list[tuple[str, dict[str, str]]]:
    available = real.get_available_providers()
    return [pair for pair in named.items() if pair[0] in available] or [(CPU, {})]
