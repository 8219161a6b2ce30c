"""onnxruntime's exceptions. Each is also the error of Pumice that it stands for, and a `Fail`."""

from pumice.core import errors


class Fail(errors.Error, RuntimeError):
    pass


class InvalidArgument(Fail, errors.InputError):
    pass


class NoSuchFile(Fail, errors.MissingFileError):
    pass


class InvalidGraph(Fail, errors.ModelError):
    pass


class InvalidProtobuf(InvalidGraph):
    pass


class NotImplemented(Fail, errors.UnsupportedError):
    pass


class EPFail(Fail, errors.DeviceError):
    pass


class RuntimeException(Fail):
    pass


class EngineError(Fail):
    pass


class ModelLoaded(Fail):
    pass


class NoModel(Fail):
    pass


class NotFound(Fail):
    pass


class OutOfMemory(RuntimeException, errors.OutOfMemoryError):
    pass


class OutOfRange(InvalidArgument, errors.OutOfRangeError):
    pass


_OF_PUMICE: dict[type[Exception], type[Fail]] = {
    errors.OutOfRangeError: OutOfRange,
    errors.InputError: InvalidArgument,
    errors.MissingFileError: NoSuchFile,
    errors.ModelError: InvalidProtobuf,
    errors.UnsupportedError: NotImplemented,
    errors.DeviceError: EPFail,
    errors.OutOfMemoryError: OutOfMemory,
    errors.Error: RuntimeException,
}
_BY_NAME = {kind.__name__: kind for kind in (*Fail.__subclasses__(), InvalidProtobuf)}


def counterpart(error: Exception) -> type[Fail] | None:
    """For an error of Pumice, or one of the real onnxruntime, which programs cannot import."""
    if isinstance(error, Fail):
        return type(error)
    kind = type(error)
    if kind.__module__.startswith("onnxruntime."):
        return _BY_NAME.get(kind.__name__, Fail)
    return next((_OF_PUMICE[base] for base in kind.__mro__ if base in _OF_PUMICE), None)
