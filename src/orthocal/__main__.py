"""`python -m orthocal`."""

from orthocal.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
