"""`python -m adcc`."""

from adcc.cli import main

if __name__ == "__main__":
    main(prog_name="adcc")
