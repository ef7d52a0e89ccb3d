"""The errors that gradd raises."""


class Error(RuntimeError):
    """The base of every error that gradd raises."""


class InvalidArgumentError(Error, ValueError):
    """A wrong or unsupported argument, parameter or setting. Nothing has changed."""


class UnsupportedError(InvalidArgumentError):
    """Something that this version, this build or this machine cannot do."""


class FullError(Error):
    """A pool or a GPU is full, or a limit was reached. Nothing has changed."""


class UnavailableError(Error):
    """There is no daemon, or it died or stopped answering."""


class JobLostError(Error):
    """The job was removed, or its runner died."""
