"""The entry point of `python -m vqaflow`."""

from vqaflow.cli import main

main()
