"""`python -m pyg_sage_ext`, which `torchrun` can launch."""

import sys

from pyg_sage_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
