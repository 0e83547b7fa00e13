"""All code that runs inside a job. Imports `protocol` alone, and never Polars."""
