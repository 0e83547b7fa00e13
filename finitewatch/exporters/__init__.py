"""Everything that reads a snapshot: Prometheus, HTTP, roofline files."""
