"""What a reader raises."""


class ReadError(Exception):
    """The message names the file, the line if there is one, and the cause."""


class UnknownFormatError(ReadError):
    """The file is not a capture. In a folder of many files, such a file is skipped."""


class ExportError(UnknownFormatError):
    """The file is in a profiler's binary format. The message has the command that exports it."""
