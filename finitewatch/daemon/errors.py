"""Why a daemon does not start."""


class StartError(Exception):
    """Its message names the cause and the way out."""


class AddressInUseError(StartError):
    pass
