"""Errors that a user can correct. The command line prints them without a traceback."""


class ResnetsError(Exception):
    """The base class of every error whose message is written for the user.

    Example:
        >>> try:
        ...     resnets.load_config("quickstart", {"model.depth": "deep"})
        ... except resnets.ResnetsError as error:
        ...     print(error)
        model.depth must be an integer, not 'deep'.
    """


class ConfigError(ResnetsError):
    """A setting is unknown, is invalid or has no effect."""


class DataError(ResnetsError):
    """A data set is missing or corrupt."""


class RunError(ResnetsError):
    """A run directory cannot be used as requested."""


class DivergedError(ResnetsError):
    """The loss or the weights became non-finite."""
