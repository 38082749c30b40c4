"""The errors and the warning that unskew raises on purpose."""


class UnskewError(Exception):
    """Something went wrong that the message explains. The command exits with status 1."""


class InputError(UnskewError, ValueError):
    """Bad input or usage. The message names the cause and the fix; the command exits with 2."""


class Diverged(UnskewError):
    """A loss or a weight stopped being finite."""


class UnskewWarning(UserWarning):
    """The work goes on, but its result may mislead."""
