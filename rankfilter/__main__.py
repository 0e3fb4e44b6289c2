"""``python -m rankfilter``."""

import sys

from rankfilter.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
