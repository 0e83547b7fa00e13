"""The files of `run --capture`, and what `replay` concludes from them. It imports no framework."""
