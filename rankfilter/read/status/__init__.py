"""Where the ranks of a running job are: from the ends of their files, and from their beats."""
