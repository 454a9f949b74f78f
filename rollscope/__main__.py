import sys

from rollscope.cli import main

if __name__ == "__main__":
    sys.exit(main())
