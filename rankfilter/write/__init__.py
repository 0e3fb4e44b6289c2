"""Everything that runs inside a logging call: the filter, its hooks, formatters and handlers."""
