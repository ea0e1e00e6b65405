import sys

from batchconv.cli import main

sys.exit(main())
