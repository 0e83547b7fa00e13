"""The series at /metrics."""
