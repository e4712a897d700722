"""Lets `python -m halfbyte` stand for the `halfbyte` command."""

from halfbyte.cli import main

if __name__ == "__main__":
    main()
