"""`batchconv run` as a Ray job. It takes the same arguments:

ray job submit --working-dir . -- python jobs/convert_zoo.py ZOO -o OUT
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Workers import the uploaded checkout, so it must precede any installed release on the driver too.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from batchconv.cli import main

    sys.exit(main(["run", *sys.argv[1:]]))
