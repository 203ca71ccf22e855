import sys

from opdkern.cli import main

sys.exit(main())
