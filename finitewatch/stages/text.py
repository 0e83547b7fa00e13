"""Polars' strings are views into the buffers they came in, so one name can hold a whole batch."""

import polars as pl


def with_copied_text(frame: pl.DataFrame) -> pl.DataFrame:
    """With copies of its text, for rows that outlive the frame that they were taken from."""
    return frame.with_columns(pl.col(pl.String) + "")
