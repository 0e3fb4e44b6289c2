"""Who this process is within its job, and sets of ranks."""
