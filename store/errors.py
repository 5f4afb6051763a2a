"""The errors that users see. Each message names the cause and the remedy, and is shown without a traceback."""


class LossbookError(Exception):
    """The work failed. The command line ends with status 1."""


class InputError(LossbookError):
    """Wrong usage or bad input: trying again cannot help. The command line ends with status 2."""


class PassingError(LossbookError):
    """A fault that may pass, such as a dropped connection. Flows retry it."""
