"""Files of CURVE keys and of the HTTP token. No error message quotes a file's content.

A key is a line: `finitewatch-public-key` or `finitewatch-secret-key`, a space, and 40 characters of
Z85. A comment may follow the key, and other lines start with `#`.
"""

import os
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path

from zmq.utils import z85

PUBLIC, SECRET = "finitewatch-public-key", "finitewatch-secret-key"
KEY_FILE, SERVER_KEY_FILE = "FINITEWATCH_KEY_FILE", "FINITEWATCH_SERVER_KEY_FILE"
MIN_TOKEN_CHARS = 16

_MAX_FILE_BYTES = 4 << 20
_PLAIN_NAME = re.compile(r"[\w.@ -]+\.[a-z]{2,8}|[a-z_-]{0,15}")


class KeyFileError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class ClientKeys:
    secret: bytes = field(repr=False)
    server: bytes


def read_client_keys(
    key_file: str | Path | None, server_key_file: str | Path | None
) -> ClientKeys | None:
    if not (key_file or server_key_file):
        return None
    if not (key_file and server_key_file):
        raise KeyFileError(
            f"a client needs both its own secret key ({KEY_FILE}) and the daemon's public key "
            f"({SERVER_KEY_FILE})"
        )
    return ClientKeys(read_key(Path(key_file), SECRET), read_key(Path(server_key_file), PUBLIC))


def read_key(path: Path, kind: str) -> bytes:
    keys = read_keys(path, kind)
    if len(keys) != 1:
        raise KeyFileError(f"{path}: holds {len(keys)} keys, and must hold one")
    return keys[0]


def read_keys(path: Path, kind: str) -> list[bytes]:
    keys = []
    for number, line in enumerate(_read_text(path, "key file").splitlines(), 1):
        label, key, *_ = *line.split(), "", ""
        if not label or label.startswith("#"):
            continue
        if label in (PUBLIC, SECRET) and label != kind:
            wanted = "a public key, from a .pub" if kind == PUBLIC else "a secret key, from a .key"
            raise KeyFileError(f"{path}:{number}: this is the other half; it must be {wanted} file")
        if label != kind or not _is_key(key):
            raise KeyFileError(f"{path}:{number}: this is no key from `finitewatch keygen`")
        keys.append(key.encode())
    return keys


def read_token(path: Path) -> str:
    token = _read_text(path, "token file").strip()
    if len(token) < MIN_TOKEN_CHARS or not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
        raise KeyFileError(
            f"{path}: a token is one word of {MIN_TOKEN_CHARS} or more letters, "
            "digits and -._~+/=; "
            "`finitewatch keygen --token` makes one"
        )
    return token


def read_password(path: Path) -> str:
    lines = _read_text(path, "password file").strip().splitlines()
    if len(lines) != 1:
        raise KeyFileError(f"{path}: a password file has one line")
    return lines[0]


def check_credentials(path: Path) -> None:
    text = _read_text(path, "credentials file")
    if not ("BEGIN NATS USER JWT" in text and "BEGIN USER NKEY SEED" in text):
        raise KeyFileError(f"{path}: this is no .creds file of NATS, with a user's JWT and seed")


def shown(path: Path, what: str) -> str:
    """The path for a message, unless it could be a secret that was given in place of its file."""
    is_plain = _PLAIN_NAME.fullmatch(path.name) and SECRET not in str(path)
    if is_plain or os.path.lexists(path):
        return str(path)
    return f"the {what} (its name is withheld: it may be the secret itself, and must be a path)"


def _is_key(text: str) -> bool:
    try:
        return len(text) == 40 and z85.encode(z85.decode(text)).decode() == text
    except (KeyError, ValueError, OverflowError, struct.error):
        return False


def _read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise KeyFileError(f"{shown(path, what)}: cannot be read: {error.strerror}") from None
    if len(raw) > _MAX_FILE_BYTES:
        raise KeyFileError(f"{path}: a {what} has at most {_MAX_FILE_BYTES >> 20} MiB")
    if b"\0" in raw:
        raise KeyFileError(f"{path}: not UTF-8 text; save the file as UTF-8")
    return raw.decode("utf-8-sig", errors="replace")
