"""Pumice's exceptions. Each is also the built-in that a Python or NumPy user would catch."""

import numpy as np


class Error(Exception):
    """The base of every error that Pumice raises."""


class InputError(Error, ValueError):
    """An argument or an input tensor is not what the call needs."""


class ShapeError(InputError):
    """The operands of an operation do not fit together."""


class AxisError(ShapeError, np.exceptions.AxisError):
    """A tensor has no axis of that number."""


class ArgumentError(Error, TypeError):
    """An argument is of the wrong kind, or has a dtype for which an operation is not defined."""


class NumberError(InputError, OverflowError):
    """A Python number does not fit the dtype that it must take."""


class LinAlgError(InputError, np.linalg.LinAlgError):
    """A matrix is not square, is singular, or otherwise has no such factorisation."""


class TracingError(Error, TypeError):
    """A function that is being traced does something that cannot be replayed."""


class OutOfRangeError(InputError, IndexError):
    """An index points outside its tensor."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class CheckpointError(Error, ValueError):
    """A checkpoint is damaged, or does not fit what it is loaded into."""


class MissingFileError(FileError, FileNotFoundError):
    """A model or an input file does not exist."""


class ModelError(Error, ValueError):
    """A model's files are damaged, or break the rules of their format."""


class UnsupportedError(Error, NotImplementedError):
    """Valid work that Pumice, or the chosen device, cannot do."""


class MissingFunctionError(UnsupportedError, TypeError):
    """A function of NumPy, or an argument of one, that arrays on a device do not have."""


class DeviceError(Error, RuntimeError):
    """The device or its driver failed."""


class DeviceLostError(DeviceError):
    """The device was reset or removed."""


class UnknownDeviceError(DeviceError, ValueError):
    """No usable device has the given id."""


class OutOfMemoryError(Error, MemoryError):
    """The device has too little memory for the work."""


class TooLargeError(UnsupportedError, OutOfMemoryError):
    """One tensor is larger than the device can allocate."""


class CompileError(Error, RuntimeError):
    """A kernel or a plan is malformed."""


class KernelError(Error, RuntimeError):
    """A user's kernel has done what is undefined on a GPU, such as a race."""


class EmulationWarning(UserWarning):
    """Much work is in float64, which this GPU lacks and Pumice emulates."""


class NoGpuWarning(UserWarning):
    """`device="auto"` found no GPU, so the work runs on `cpu`."""
