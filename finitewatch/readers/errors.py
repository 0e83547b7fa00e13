"""What a reader raises."""


class ReadError(Exception):
    """Its message names the file, the line if there is one, and the cause."""
