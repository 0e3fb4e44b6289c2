"""Sends the folded log to an OpenTelemetry collector. It needs the extra `otlp`."""
