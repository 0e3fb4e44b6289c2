"""Printed text, as opposed to logged records. `capture/prints.py` and the relay of `run --stdio` share all of this.

A `Sorter` cuts a stream's text into entries, `levels` says which of them are errors, and a `Keeper` saves them.
"""
