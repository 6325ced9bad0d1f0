class Error(Exception):
    """Any failure that Skiff reports, but for the host's memory running out, which is a MemoryError."""


class ArgumentError(Error, ValueError):
    """The call was refused, and nothing has changed."""


class UnsupportedError(Error):
    """This model cannot do that, as an encoder cannot chat."""


class LoadError(Error):
    """A file, a download or a device is not to be had, or the model does not fit."""


class ComputeError(Error):
    """The work failed on the device, or its result is not finite."""
