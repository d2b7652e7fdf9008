"""The command line: `python -m tapekit demo`, and `--version`."""

from argparse import ArgumentParser
from pathlib import Path

from tapekit import __version__


def main() -> None:
    parser = ArgumentParser(prog="python -m tapekit")
    parser.add_argument("--version", action="version", version=f"tapekit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "recover a conductivity field from noisy measurements"
    command = commands.add_parser("demo", help=summary, description=summary)
    command.add_argument(
        "--output",
        type=Path,
        default=Path("runs", "demo"),
        help="the folder for the picture and the TensorBoard log (default: %(default)s)",
    )
    output = parser.parse_args().output

    from tapekit import demo

    try:
        demo.run(output)
    except OSError as error:
        parser.exit(1, f"Cannot write under {output}: {error}. Choose a folder with --output.\n")


if __name__ == "__main__":
    main()
