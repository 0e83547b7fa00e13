"""The part that runs inside a job. It imports neither Polars nor the daemon."""
