"""What `rankfilter run` does in each Python process below its command."""

import os

SETTINGS = "RANKFILTER_RUN"  # The variable that has, as JSON, the flags of `run`, its `cwd`, and the rank's `file`.
SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")  # It goes first on PYTHONPATH.
