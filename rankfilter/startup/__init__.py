"""Setting logging up: loading a config, checking it and applying it."""
