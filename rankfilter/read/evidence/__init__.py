"""Turns records, beats, stacks and dumps into pieces of evidence, and keeps what is known of each process."""
