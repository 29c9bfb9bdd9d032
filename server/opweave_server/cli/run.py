"""`opweave run`."""

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import ZipFile, is_zipfile

import click
import numpy as np

from opweave import Array, Error
from opweave.graph import format_dtype, format_shape
from opweave.loading import load_with
from opweave.runtime import Place, Profiler, Settings, available_cpus
from opweave_server.backends.engine.precision import precision_of
from opweave_server.backends.samples import read_samples
from opweave_server.cli.common import ModelArgument, echo_table, key_value_pairs, locate, model_options

_PROFILED_RUNS = 10
_SLOWEST_NODES = 10


@click.command("run")
@model_options
@click.argument("inputs", metavar="[INPUT]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--text", "texts", metavar="TEXT", multiple=True, help="A text for the model's task. Repeatable.")
@click.option(
    "--option",
    "options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=key_value_pairs,
    help="An option of the task, such as top_k=3 or threshold=0.3. Repeatable.",
)
@click.option("-o", "--output", metavar="OUTPUT.npz", type=click.Path(path_type=Path), help="Save the tensors here.")
@click.option(
    "--profile", is_flag=True, help=f"Run {_PROFILED_RUNS} times on one thread, and show where the time goes."
)
def command(
    model: str,
    outputs: list[str] | None,
    signature: str | None,
    parameters: dict[str, str],
    inputs: Sequence[Path],
    texts: Sequence[str],
    options: dict[str, str],
    output: Path | None,
    profile: bool,
) -> None:
    """Run a model with no server, on pictures, texts or tensors.

    An INPUT is a picture, a folder, or a file of lines (- for the standard input), and each answer is printed as a
    line of JSON. Or it is one .npz file, whose arrays are named NAME or in:NAME; those named out:NAME are passed over.
    """
    if not inputs and not texts:
        raise click.UsageError("give an INPUT or --text")
    if missing := [path for path in inputs if str(path) != "-" and not path.exists()]:
        raise Error(f"cannot read {missing[0]}: there is no such file or folder")
    if any(path.suffix.lower() == ".npz" or (path.is_file() and is_zipfile(path)) for path in inputs):
        if len(inputs) > 1 or texts or options:
            raise click.UsageError("an .npz file must be the only input, and takes no --option")
        return _run_tensors(locate(model, outputs, signature, parameters), inputs[0], output, profile)
    if outputs or output or profile:
        raise click.UsageError("--outputs, --output and --profile need an .npz file as the input")
    # Imported only now, because tensors need none of the server.
    from opweave_server.cli.run_task import run_task

    if failures := run_task(
        model, parameters | ({"signature": signature} if signature else {}), inputs, texts, options
    ):
        raise Error(f"{failures} of the inputs failed; their lines hold the errors")
    return None


def _run_tensors(located: ModelArgument, inputs: Path, output: Path | None, profile: bool) -> None:
    feeds = read_samples(inputs).inputs
    with tempfile.TemporaryDirectory() as scratch:
        profiler = Profiler(Path(scratch)) if profile else None
        settings = Settings(
            1 if profile else available_cpus(), profiler=profiler, precision=precision_of(located.config)
        )
        loaded = load_with(located.path, located.selection, settings)
        for _ in range(_PROFILED_RUNS if profile else 1):
            answers = loaded.run(feeds)
        if output:
            _save(answers, output)
        echo_table((name, *_summary(answer)) for name, answer in answers.items())
        if profiler:
            _echo_profile(profiler.finish())


def _summary(answer: object) -> tuple[str, str, str]:
    if not isinstance(answer, np.ndarray):
        return type(answer).__name__, "", ""
    values = np.array2string(answer.ravel(), max_line_width=10_000, threshold=10, precision=5, suppress_small=True)
    return format_dtype(answer.dtype), format_shape(answer.shape), values


def _save(answers: Mapping[str, Array], file: Path) -> None:
    if others := [name for name, answer in answers.items() if not isinstance(answer, np.ndarray)]:
        raise Error(f"output '{others[0]}' is not a tensor, so {file} cannot hold it; pick others with --outputs")
    try:
        # np.savez takes names as keywords, and so cannot save an output called `file`.
        with ZipFile(file, "w") as archive:
            for name, array in answers.items():
                storable = array.astype({"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype), copy=False)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, storable, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot write {file}: {error.strerror}") from error


def _echo_profile(seconds: Counter[Place]) -> None:
    by_op = Counter[Place]()
    for place, taken in seconds.items():
        by_op[place._replace(node="")] += taken
    total = seconds.total() or 1
    for title, ranking in ("", by_op.most_common()), ("Slowest nodes", seconds.most_common(_SLOWEST_NODES)):
        rows = [(f"{t / _PROFILED_RUNS * 1e3:.3f}", f"{t / total:.1%}", *place) for place, t in ranking]
        click.echo()
        echo_table([("ms", "Share", "Op", "Runs in", title), *rows])
