"""Reads a job's logs as one. Nothing here imports the writing side."""
