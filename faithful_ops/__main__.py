import sys

from faithful_ops.diagnose.cli import main

if __name__ == "__main__":
    sys.exit(main())
