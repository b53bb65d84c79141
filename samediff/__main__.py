"""`python -m samediff`."""

import sys

from samediff.cli import main

sys.exit(main())
