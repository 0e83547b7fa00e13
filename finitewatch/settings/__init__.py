"""YAML files read into strict models, with errors that name file, line and cause."""
