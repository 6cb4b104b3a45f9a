import sys

from faithful_ops.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
