"""The exceptions. Each is also the built-in one that Python code expects for its cause."""


class Error(Exception):
    """The base of pinframe's exceptions. A failed call leaks nothing and changes no input."""

    can_retry: bool = False
    """Whether the same call may succeed later, as when others have released memory."""

    def __str__(self) -> str:
        # `KeyError` would put the message in quotes.
        return Exception.__str__(self)


class OutOfMemoryError(Error, MemoryError):
    """A budget has no room, or a dataset is too large to load whole."""


class InputError(Error, ValueError):
    """The data or the arguments cannot be used as they are."""


class OutOfRangeError(InputError, OverflowError):
    """An expression's value does not fit its type. The message names the first such row."""


class NoSuchColumnError(Error, KeyError):
    """No column has that name."""


class OutOfBoundsError(Error, IndexError):
    """The rows asked for do not exist."""


class WrongTypeError(Error, TypeError):
    """The call does not take a column or an object of that type."""


class TensorError(Error, BufferError):
    """A column cannot be given as a tensor, or not as it was asked for."""


class BadFileError(Error, OSError):
    """A file cannot be read. The message names it, and the cause."""


class NoSuchFileError(BadFileError, FileNotFoundError):
    """A file does not exist."""


class SourceError(InputError, OSError):
    """A reader of batches met an I/O error, such as a timeout. Another try may succeed."""


class DeviceError(Error, RuntimeError):
    """The driver or the operating system refused."""


class DeviceUnavailableError(DeviceError):
    """There is no such GPU, or no driver."""


class DeviceLostError(DeviceError):
    """The GPU's context is unusable, or the process is a forked child. Start a new process."""
