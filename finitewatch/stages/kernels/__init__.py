"""The stage for kernel records: evaluate metrics, filter invalid values, and aggregate."""
