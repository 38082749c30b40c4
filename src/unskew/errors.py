"""The errors and the warning that unskew raises on purpose."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

# PyTorch reports most failed allocations as a plain RuntimeError.
_SIGNS_OF_NO_MEMORY = (
    *("allocate memory", "not enough memory", "out of memory"),
    *("std::bad_alloc", "_STATUS_ALLOC_FAILED"),
)


class UnskewError(Exception):
    """Something went wrong that the message explains. The command exits with status 1."""


class InputError(UnskewError, ValueError):
    """Bad input or usage. The message names the cause and the fix; the command exits with 2."""


class HoldsMasks(InputError):
    """The data is for segmentation, and another task was asked of it."""

    def __init__(self, where: object) -> None:
        super().__init__(f"{where} has masks beside its images. Pass --task segmentation.")


class UnknownClass(InputError):
    """Later data has a class that the run does not."""


class Diverged(UnskewError):
    """A loss or a weight stopped being finite."""


class UnskewWarning(UserWarning):
    """The work goes on, but its result may mislead."""


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turn a lack of memory, or an error of the system, into an UnskewError of one line.

    It also serves as a decorator, except on a generator, whose body needs the `with`.
    """
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has left, as `head` does, so there is nobody to tell
    except (MemoryError, OSError, RuntimeError) as error:
        said = str(error).strip().partition("\n")[0]
        if _is_lack_of_memory(error):
            raise UnskewError(
                "There is not enough memory. Use a smaller --batch-size, --image-size or "
                f"--backbone, or fewer --workers. The cause: {said or type(error).__name__}"
            ) from error
        if isinstance(error, OSError):
            where = "" if error.filename is None else f"{error.filename}: "
            raise UnskewError(f"{where}{error.strerror or said}.") from error
        raise


def _is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or any(s in str(error) for s in _SIGNS_OF_NO_MEMORY)
