"""`python -m attnlayers`."""

from .diagnostics._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
