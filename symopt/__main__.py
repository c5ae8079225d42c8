"""`python -m symopt` is the `symopt` command."""

import sys

from symopt.cli import main

sys.exit(main())
