"""The formula language: text to tree to Polars expressions. Nothing here calls eval."""
