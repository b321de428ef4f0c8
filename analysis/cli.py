"""The `analysis` command."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from analysis.batch import catalogue


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a notebook failed, 2 if the request was wrong and nothing ran."""
    arguments = _parser().parse_args(argv)
    try:
        return arguments.command(arguments)
    except (ValueError, OSError) as error:
        print(f"analysis: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("analysis: interrupted. Finished results are kept.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "analysis", description="Run the Inductive Bias Lab notebooks."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="execute notebooks and write a report")
    run.add_argument(
        "notebooks",
        nargs="*",
        metavar="NOTEBOOK",
        help=f"{', '.join(catalogue.NOTEBOOKS)}, or the path of an edited copy (default: all five)",
    )
    run.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="folder for <notebook>.ipynb, <notebook>.nc and index.html",
    )
    run.add_argument("--preset", metavar="NAME", help="a named set of parameters, such as smoke")
    run.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in the notebooks that declare it; overrides the preset",
    )
    run.set_defaults(command=_run)

    copy = commands.add_parser("copy", help="copy the notebooks and presets out for editing")
    copy.add_argument("folder", type=Path, metavar="DIR")
    copy.set_defaults(command=_copy)
    return parser


def _run(arguments: argparse.Namespace) -> int:
    # Imported late, so that help and mistyped names are answered at once.
    from analysis.batch.planning import plan

    out = arguments.out.expanduser()
    jobs = plan(arguments.notebooks, out, arguments.preset, dict(arguments.parameter))

    from analysis.batch.execution import FAILED, execute
    from analysis.batch.report import write_report

    succeeded = True
    for number, job in enumerate(jobs, 1):
        name, started = job.notebook.stem, time.monotonic()
        print(f"[{number}/{len(jobs)}] {name}", flush=True)
        if problem := execute(job):
            print(f"      failed: {problem}\n      see {job.path(FAILED)}", file=sys.stderr)
            succeeded = False
        else:
            print(f"      done in {time.monotonic() - started:.0f} s", flush=True)
        report = write_report(out)
    print(f"Report: {report}")
    return 0 if succeeded else 1


def _copy(arguments: argparse.Namespace) -> int:
    copied = catalogue.copy_to(arguments.folder.expanduser())
    print(f"{len(copied)} notebooks and presets are in {arguments.folder}.")
    return 0
