"""What the daemon has committed: its state, and Parquet files of all that it has seen."""
