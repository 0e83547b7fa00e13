"""The stage for tensor records: count invalid values, and extract evidence of faults."""
