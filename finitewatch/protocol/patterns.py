"""The shell-style patterns by which a job or an operator declares values expected."""

from fnmatch import fnmatchcase


def check_pattern(pattern: str) -> str:
    if not pattern.strip() or min(pattern) < " ":
        raise ValueError(f"{pattern!r:.80} is no pattern; write a name, with * for any text")
    return pattern


def matches(pattern: str, name: str) -> bool:
    """A pattern also matches literally, because names such as TCC_HIT[0] have brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def covers(pattern: str, name: str) -> bool:
    """Also matches a parent module's name: `blocks.1` covers `blocks.1.norm.bias`."""
    return matches(pattern, name) or fnmatchcase(name, f"{pattern}.*")
