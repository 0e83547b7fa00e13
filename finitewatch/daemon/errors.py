"""Why a daemon does not start."""


class StartError(Exception):
    """The message gives the cause and the remedy, and is shown to the user."""


class AddressInUseError(StartError):
    pass
