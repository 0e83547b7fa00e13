"""The formula language and the metric packs. Imports `protocol` and `yaml_file`."""
