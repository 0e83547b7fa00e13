"""All that runs inside a job. It imports `wire` alone, and never Polars."""
