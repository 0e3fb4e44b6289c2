"""The command line: one small module per command, with arguments in and rendering out."""
