"""What a reader raises."""


class ReadError(Exception):
    """Its message names the file, the line if there is one, and the cause."""


class UnknownFormatError(ReadError):
    """The file is no capture, which in a folder of many files is no fault."""


class ExportError(UnknownFormatError):
    """The file is a profiler's own, and its message has the command that exports it."""
