"""`finitewatch keygen`."""

import os
import secrets
from pathlib import Path
from typing import Annotated

import typer

from finitewatch.cli.terminal import fail, say


def keygen(
    name: Annotated[Path, typer.Argument(metavar="NAME", help="The files' path, less the suffix.")],
    token: Annotated[
        bool, typer.Option("--token", help="Make NAME.token, for HTTP, and no keys.")
    ] = False,
) -> None:
    """Make a key pair for the daemon or a client: NAME.key, which is secret, and NAME.pub."""
    import zmq

    from finitewatch.protocol.keys import PUBLIC, SECRET

    if name.name in ("", ".."):
        fail("NAME must end in a name for the files, such as keys/daemon")
    if token:
        files = {f"{name}.token": (secrets.token_urlsafe(32), 0o600)}
    else:
        public, secret = (key.decode() for key in zmq.curve_keypair())
        files = {
            f"{name}.key": (f"{SECRET} {secret}", 0o600),
            f"{name}.pub": (f"{PUBLIC} {public}", 0o644),
        }
    if taken := next(filter(os.path.lexists, files), None):
        fail(f"{taken} is there already, and is left as it is")
    made = []
    for path, (line, mode) in files.items():
        try:
            name.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                made.append(Path(path))
                file.write(f"{line}\n")
        except OSError as error:
            for leftover in made:  # a second try would refuse to overwrite it
                leftover.unlink()
            fail(f"{path}: cannot be written: {error.strerror}")
    for path, (_, mode) in files.items():
        say(f"wrote {path}{', which only you can read' * (mode == 0o600)}")
