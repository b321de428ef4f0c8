"""The `analysis` command: its arguments, and the commands that must answer without torch."""

import argparse
import io
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from analysis import catalogue


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a notebook failed, 2 if the request was wrong and nothing ran."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe's encoding has no Greek.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = _parser().parse_args(argv)
    # Slurm ends a job with SIGTERM, which should stop the kernels as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if given.command == "list":
            print(_listing(given.notebooks))
        elif given.command == "copy":
            catalogue.copy_to(given.folder)
            print(f"The notebooks, their replications and their presets are in {given.folder}.")
        else:
            from analysis.cli.commands import carry_out

            return carry_out(given)
        return 0
    except (ValueError, OSError) as error:
        print(f"analysis: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("analysis: interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        if self.prog.split()[-1] in ("analysis", "run", "sweep"):
            return f"{super().format_help()}\n{_listing([])}\n"
        return super().format_help()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("analysis", description="Run the Inductive Bias Lab notebooks.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    notebook = "a name from the list below, or the path of an edited copy"

    run = commands.add_parser("run", help="execute notebooks and write a report")
    run.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK", help=f"{notebook} (default: the papers')"
    )
    _add_shared(run, "notebooks at a time (default: one per core on the embedded data, else 1)")

    inspect = commands.add_parser("inspect", help="find what one trained model has learned")
    inspect.add_argument(
        "model",
        metavar="MODEL",
        help="a timm, Hugging Face or torchvision name, or file.py:factory with -p weights FILE",
    )
    inspect.add_argument("data", metavar="DATA", help="a folder of images, a table or an .npz file")
    _add_shared(inspect, argparse.SUPPRESS)

    sweep = commands.add_parser("sweep", help="execute a notebook over a grid, and merge")
    sweep.add_argument("notebook", metavar="NOTEBOOK", help=notebook)
    sweep.add_argument(
        "--grid",
        nargs="+",
        action="append",
        required=True,
        metavar=("NAME", "VALUE"),
        help="a parameter and its values, or a YAML file of such; may be repeated",
    )
    _add_shared(sweep, "points at a time on this machine (default: 1)")
    sweep.add_argument("--threads", type=int, default=1, metavar="N", help="per point (default: 1)")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="a dask scheduler, or its .json file")

    export = commands.add_parser("export", help="write a result's figures, claims and references")
    export.add_argument("result", type=_path, metavar="RESULT.nc")
    export.add_argument("--out", type=_path, metavar="DIR", help="default: RESULT_export beside it")
    export.add_argument("--width", type=float, default=3.25, metavar="INCHES", help="default: 3.25")
    export.add_argument("--notebook", metavar="PATH", help="the edited copy that made the result")
    export.add_argument("--experiments", nargs="+", default=[], metavar="NAME", help="default: all")
    meaning = "a model's name in figures and tables; may be repeated"
    export.add_argument(
        "--name", nargs=2, action="append", default=[], metavar=("MODEL", "SHOWN"), help=meaning
    )

    report = commands.add_parser("report", help="write index.html for the results in a folder")
    report.add_argument("out", type=_path, metavar="DIR")

    listed = commands.add_parser("list", help="show notebooks, experiments, presets and parameters")
    listed.add_argument("notebooks", nargs="*", metavar="NOTEBOOK", help="show these in full")

    copy = commands.add_parser("copy", help="copy the notebooks and their code out for editing")
    copy.add_argument("folder", type=_path, metavar="DIR")
    return parser


def _add_shared(parser: argparse.ArgumentParser, jobs: str) -> None:
    parser.add_argument(
        "--out", required=True, type=_path, metavar="DIR", help="for the results and index.html"
    )
    parser.add_argument("--preset", metavar="NAME", help="a named set of parameters, such as smoke")
    parser.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in the notebooks that declare it; overrides the preset",
    )
    parser.add_argument("--jobs", type=int, metavar="N", help=jobs)
    parser.add_argument("--fresh", action="store_true", help="reuse nothing from earlier runs")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _listing(names: Sequence[str]) -> str:
    """The named notebooks in full, or else all in brief. It is read from their source."""
    parts = []
    for notebook in map(catalogue.find, names or catalogue.EVERY_NOTEBOOK):
        cells = catalogue.cells(notebook)
        parameters = catalogue.parameters(notebook, cells)
        named = parameters.get("result_name", [notebook.stem])[0].strip("\"'")
        title = catalogue.title(cells)
        lines = [f"{notebook.stem}: {title}" if title else notebook.stem]
        for kind, listed in [
            ("experiments", catalogue.experiments(cells)),
            ("presets", catalogue.presets(notebook, catalogue.replication(cells) or named)),
            ("parameters", [] if names else parameters),
        ]:
            lines += textwrap.wrap(f"  {kind}: {', '.join(listed)}", 100, subsequent_indent="    ")
        if names:
            for name, (value, meaning) in parameters.items():
                lines.append(f"    {name} = {value}".ljust(40) + f"  {meaning}")
        parts.append("\n".join(lines))
    if not names:
        parts.append("`analysis list NOTEBOOK` gives each parameter's default and meaning.")
    return "\n\n".join(parts)
