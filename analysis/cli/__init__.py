"""The `analysis` command. Imports are late, so that help and typos are answered at once."""

import argparse
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from analysis import catalogue, checks, files
from analysis.cli import listing


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a notebook failed, 2 if the request was wrong and nothing ran."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe's encoding has no Greek.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    is_main = threading.current_thread() is threading.main_thread()
    # Slurm ends a job with SIGTERM, which should stop the kernels as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        return arguments.command(arguments)
    except (ValueError, OSError) as error:
        print(f"analysis: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("analysis: interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before)


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        listed = self.prog.split()[-1] in ("analysis", "run", "sweep")
        return super().format_help() + (f"\n{_overview()}\n" if listed else "")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("analysis", description="Run the Inductive Bias Lab notebooks.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    notebook = "a name from the list below, or the path of an edited copy"

    run = commands.add_parser("run", help="execute notebooks and write a report")
    run.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK", help=f"{notebook} (default: the first five)"
    )
    _add_shared(run, "notebooks at a time (default: one per core on the embedded data, else 1)")
    run.set_defaults(command=_run)

    inspect = commands.add_parser("inspect", help="find what one trained model has learned")
    inspect.add_argument(
        "model",
        metavar="MODEL",
        help="a timm, Hugging Face or torchvision name, or file.py:factory with -p weights FILE",
    )
    inspect.add_argument("data", metavar="DATA", help="a folder of images, a table or an .npz file")
    _add_shared(inspect, argparse.SUPPRESS)
    inspect.set_defaults(command=_inspect)

    sweep = commands.add_parser(
        "sweep", help="execute a notebook at each point of a grid, and merge"
    )
    sweep.add_argument("notebook", metavar="NOTEBOOK", help=notebook)
    sweep.add_argument(
        "--grid",
        nargs="+",
        action="append",
        required=True,
        metavar=("NAME", "VALUE"),
        help="a parameter and its values, or a YAML file of such; may be repeated",
    )
    _add_shared(sweep, "local dask workers (default: 1, without dask)")
    sweep.add_argument(
        "--threads", type=int, default=1, metavar="N", help="for each point (default: 1)"
    )
    sweep.add_argument(
        "--scheduler", metavar="ADDRESS", help="a running dask scheduler, or its .json file"
    )
    sweep.set_defaults(command=_sweep)

    export = commands.add_parser("export", help="write a result's figures, claims and references")
    export.add_argument("result", type=_path, metavar="RESULT.nc")
    export.add_argument("--out", type=_path, metavar="DIR", help="default: RESULT_export beside it")
    export.add_argument("--width", type=float, default=3.25, metavar="INCHES", help="default: 3.25")
    export.add_argument("--notebook", metavar="PATH", help="the edited copy that made the result")
    export.add_argument("--experiments", nargs="+", default=[], metavar="NAME", help="default: all")
    export.add_argument(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("MODEL", "SHOWN"),
        help="a model's name in figures and tables; may be repeated",
    )
    export.set_defaults(command=_export)

    report = commands.add_parser("report", help="write index.html for the results in a folder")
    report.add_argument("folder", type=_path, metavar="DIR")
    report.set_defaults(command=_report)

    listed = commands.add_parser("list", help="show notebooks, experiments, presets and parameters")
    listed.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK", help="show these with defaults and help"
    )
    listed.set_defaults(command=_list)

    copy = commands.add_parser("copy", help="copy the notebooks and their code out for editing")
    copy.add_argument("folder", type=_path, metavar="DIR")
    copy.set_defaults(command=_copy)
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


@contextmanager
def _telling_what_is_kept(out: Path) -> Iterator[None]:
    """Kernels and workers keep files too, so the folder is asked."""

    def copies() -> set[Path]:
        return {*out.glob(f"{files.EARLIER}/*"), *out.glob(f"*/{files.EARLIER}/*")}

    before = copies()
    try:
        yield
    finally:
        for copy in sorted(copies() - before):
            print(f"A file as it was before is kept as {copy}.")


def _run(given: Any) -> int:
    from analysis.cli.plan import plan

    workers = None if given.jobs is None else checks.whole("--jobs", given.jobs)
    jobs = plan(given.notebooks, given.out, given.preset, dict(given.parameter), fresh=given.fresh)

    from analysis.cli import commands

    with _telling_what_is_kept(given.out):
        return 0 if commands.run(jobs, given.out, workers, given.fresh) else 1


def _inspect(given: Any) -> int:
    given.notebooks = ["inspect_model"]
    given.parameter += [("model", given.model), ("dataset", given.data)]
    if not (status := _run(given)):
        from analysis.results import load

        if "findings" in (result := load(given.out / "inspect_model.nc")).children:
            print("", *(f"- {text}" for text in result["findings"].text.values), sep="\n")
    return status


def _sweep(given: Any) -> int:
    from analysis.cli import grids

    if given.scheduler and given.jobs is not None:
        raise ValueError("A scheduler has its own workers. Leave out --jobs.")
    workers = checks.whole("--jobs", 1 if given.jobs is None else given.jobs)
    threads, grid = checks.whole("--threads", given.threads, most=1024), grids.read(given.grid)
    request = given.notebook, given.out, given.preset, dict(given.parameter), grid, given.fresh
    plan = grids.plan(*request, elsewhere=bool(given.scheduler))

    from analysis.cli import commands

    with _telling_what_is_kept(given.out):
        return 0 if commands.sweep(plan, workers, threads, given.scheduler, given.fresh) else 1


def _export(given: Any) -> int:
    from analysis.report.export import export

    out = given.out or given.result.with_name(f"{given.result.stem}_export")
    width = checks.real("--width", given.width, 2, 20, closed=True)
    chosen = [name for word in given.experiments for name in word.split(",")]
    with _telling_what_is_kept(out):
        written = export(
            given.result, out, width, given.notebook, experiments=chosen, names=dict(given.name)
        )
    print(f"{len(written)} files are in {out}.")
    return 0


def _report(given: Any) -> int:
    if not any(given.folder.glob("*.nc")):
        raise ValueError(f"{given.folder} holds no .nc file. Give a folder with results.")
    from analysis.report.page import write_report

    with _telling_what_is_kept(given.folder):
        print(f"Report: {write_report(given.folder)}")
    return 0


def _list(given: Any) -> int:
    described = (listing.describe(catalogue.find(name), in_full=True) for name in given.notebooks)
    print("\n\n".join(described) or _overview())
    return 0


def _overview() -> str:
    parts = [listing.describe(catalogue.find(n), in_full=False) for n in catalogue.EVERY_NOTEBOOK]
    return "\n\n".join(
        [*parts, "`analysis list NOTEBOOK` gives each parameter's default and meaning."]
    )


def _copy(given: Any) -> int:
    catalogue.copy_to(given.folder)
    print(f"The notebooks, their replications and their presets are in {given.folder}.")
    return 0
