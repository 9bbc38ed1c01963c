"""`python -m pentimento`."""

from pentimento.cli.main import main

if __name__ == "__main__":
    main()
