"""The error that users' files and settings raise."""


class SeqrecError(ValueError):
    """A problem with the user's input or settings. The message names the cause."""
