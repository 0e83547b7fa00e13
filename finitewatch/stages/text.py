"""Copies the text of a frame.

Polars' strings are views into the buffers they came in, so to keep one name keeps a whole batch.
"""

import polars as pl


def with_copied_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Use this for rows that outlive the frame that they were taken from."""
    return frame.with_columns(pl.col(pl.String) + "")
