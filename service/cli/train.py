"""`pinpitch train`."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from models.architecture import Design, Head, Loss, Size
from service.cli.options import (
    DEFAULT_PAINTED_FRACTION,
    LabelOption,
    StylesOption,
    create_progress_display,
    print_error,
    print_table,
)
from service.errors import SetupError

if TYPE_CHECKING:
    from models.networks.model import PinModel
    from models.training.loop import Progress
    from models.training.sample import Sample
    from service.config.line import LineConfig
    from service.training.simulated import Series, TracedSeries

WEIGHTS_FILE_NAME = "weights.safetensors"
_FINE_TUNING_STEPS = 1200  # per stage
_FINE_TUNING_LEARNING_RATE = 7e-4
_FULL_TRAINING_STEPS = 4000
_FULL_TRAINING_LEARNING_RATE = 3e-3
_TRACED_SCENES_PER_VALIDATION_SCENE = 20
_MAX_VALIDATION_SCENES = 100  # of each ray-traced series
_SCORE_TITLES = {
    "missed_count": "pins missed",
    "false_count": "false pins",
    "center_error_px": "centre error, px",
    "spacing_error_pct": "spacing error, % of a pitch",
    "wear_error_pct": "wear error, points",
}
StepsOption = Annotated[int | None, Option(min=0, help="[default: 1200 to fine-tune, else 4000]")]
CacheOption = Annotated[
    Path | None, Option(help="Cache directory for simulated images [default: OUT].")
]
RunDirectoryOption = Annotated[
    Path, Option("--out", help=f"Directory for checkpoints and {WEIGHTS_FILE_NAME}.")
]


def train_weights(
    output_directory: RunDirectoryOption,
    directory: Annotated[
        Path | None, Argument(help="A recording, or Labelme files, to fine-tune on.")
    ] = None,
    config: Annotated[
        Path | None, Option(help="The line's file, for a directory of unlabeled frames.")
    ] = None,
    label: LabelOption = None,
    simulated: Annotated[int, Option(min=0, max=10**6, help="Simulated images to add.")] = 0,
    traced: Annotated[int, Option(min=0, max=10**6, help="Ray-traced scenes to add.")] = 0,
    close_ups: Annotated[
        int, Option(min=0, max=10**6, help="Ray-traced close-ups to add, for the refiner.")
    ] = 0,
    styles: StylesOption = None,
    painted: Annotated[
        float, Option(min=0, max=1, help="Fraction of the simulated images with painted links.")
    ] = DEFAULT_PAINTED_FRACTION,
    initial_weights: Annotated[
        Path | None,
        Option("--start", help="Initial weights [default: the shipped ones, given a directory]."),
    ] = None,
    start_refiner: Annotated[
        Path | None, Option(help="Other weights, whose refiner replaces that of --start.")
    ] = None,
    rcnn_steps: StepsOption = None,
    refiner_steps: StepsOption = None,
    batch_size: Annotated[int, Option("--batch", min=2, max=1024)] = 16,
    rate: Annotated[float | None, Option(min=0, max=1, help="Peak learning rate.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31)] = 0,
    size: Size = "fast",
    extension: Annotated[bool, Option(help="Pool from each proposal's enclosing square.")] = True,
    loss: Loss = "combined",
    head: Head = "fc",
    backbone: Annotated[Path | None, Option(help="ResNet-50 safetensors for --size paper.")] = None,
    cache: CacheOption = None,
) -> None:
    """Train weights on a recording, a Labelme directory or simulated images.

    A recording needs no labels. The new weights are then compared with the initial ones.

    Run the same command again to resume it.
    """
    if directory is None and not simulated and not traced:
        raise SetupError("give a recording, a Labelme directory, --simulated N or --traced N")
    from models.training.loop import Hyperparameters, TrainingRun
    from models.training.split import has_pins, split_samples
    from models.weights import SHIPPED_WEIGHTS_PATH
    from service.training.simulated import Series, parse_pin_styles

    line = None
    if directory:
        directory, line = _open_site_directory(directory, config)
    design = Design(size, extension, loss, head)
    if initial_weights is None and directory is not None and design == Design():
        initial_weights = (line and line.file.model.weights) or SHIPPED_WEIGHTS_PATH
    model = _build_model(design, initial_weights, backbone, seed)
    if start_refiner:
        model.replace_refiner(_build_model(Design(), start_refiner, None, seed))

    training: list[Sample] = []
    validation: list[Sample] = []
    if directory:
        if line:
            site_samples = _create_pseudo_labels(directory, line, initial_weights)
        else:
            site_samples = read_labeled_samples(directory, label)
        training, validation = split_samples(site_samples, has_pins)
    output_directory.mkdir(parents=True, exist_ok=True)
    series = Series(seed, model.design.input_level, parse_pin_styles(styles), painted)
    synthetic_training, synthetic_validation = _render_sets(
        series, simulated, traced, close_ups, cache or output_directory
    )
    # The site's few frames are repeated, so that they fill about half of every batch.
    repeat_count = max(len(synthetic_training) // max(len(training), 1), 1)
    training = training * repeat_count + synthetic_training
    validation = validation or synthetic_validation

    is_fine_tuning = directory and initial_weights
    default_steps = _FINE_TUNING_STEPS if is_fine_tuning else _FULL_TRAINING_STEPS
    default_rate = _FINE_TUNING_LEARNING_RATE if is_fine_tuning else _FULL_TRAINING_LEARNING_RATE
    rcnn_steps = default_steps if rcnn_steps is None else rcnn_steps
    refiner_steps = default_steps if refiner_steps is None else refiner_steps
    hyperparameters = Hyperparameters(batch_size, rate or default_rate, seed)
    with show_training_progress() as on_progress:
        run = TrainingRun(hyperparameters, output_directory, on_progress)
        run.train_pin_model(model, training, validation, rcnn_steps, refiner_steps)
    weights_file = output_directory / WEIGHTS_FILE_NAME
    _save_weights(model, training, validation, weights_file)
    if directory and initial_weights:
        _print_comparison(initial_weights, weights_file, validation)
    print(weights_file)


def train_plate_weights(
    output_directory: RunDirectoryOption,
    simulated: Annotated[int, Option(min=2, max=10**6, help="Simulated images.")] = 1000,
    traced: Annotated[int, Option(min=0, max=10**6, help="Ray-traced scenes.")] = 1000,
    steps: Annotated[int, Option(min=1)] = 5000,
    batch_size: Annotated[int, Option("--batch", min=2, max=1024)] = 32,
    cache: CacheOption = None,
) -> None:
    """Train the network that tells outer, inner and offset plates apart."""
    import torch

    from models.networks.export import export_plate_weights
    from models.networks.plate_classifier import PlateClassifier
    from models.training.loop import Hyperparameters, TrainingRun
    from service.training.simulated import Series

    output_directory.mkdir(parents=True, exist_ok=True)
    series = Series(0, Design().input_level, (), DEFAULT_PAINTED_FRACTION)
    training, validation = _render_sets(series, simulated, traced, 0, cache or output_directory)
    torch.manual_seed(0)
    model = PlateClassifier()
    with show_training_progress() as on_progress:
        run = TrainingRun(Hyperparameters(batch_size), output_directory, on_progress)
        run.train_plate_model(model, training, validation, steps)
    export_plate_weights(model).write_file(output_directory / WEIGHTS_FILE_NAME)
    print(output_directory / WEIGHTS_FILE_NAME)


def _open_site_directory(directory: Path, config: Path | None) -> tuple[Path, "LineConfig | None"]:
    """Returns the directory of the images, and their line if they are to be model-labelled."""
    from service.config.line import load_line
    from service.recording.recordings import FRAMES_DIRECTORY, LINE_FILENAME, METADATA_FILENAME

    if (directory / METADATA_FILENAME).exists():
        return directory / FRAMES_DIRECTORY, load_line(config or directory / LINE_FILENAME)
    return directory, load_line(config) if config else None


def _render_sets(
    series: "Series", simulated: int, traced: int, close_ups: int, cache: Path
) -> tuple[list["Sample"], list["Sample"]]:
    """Returns the training and validation samples. Ray tracing uses the seed and level of `series`."""
    from models.training.split import has_pins, split_samples
    from service.training.simulated import TracedSeries

    training: list[Sample] = []
    validation: list[Sample] = []
    if simulated:
        training, validation = split_samples(render_samples(series, simulated, cache), has_pins)
    for is_close_up, count in (False, traced), (True, close_ups):
        traced_series = TracedSeries(series.seed, series.level, is_close_up)
        training += render_samples(traced_series, count, cache)
        # Validating on unseen kinds of pin selects the checkpoint that generalizes best.
        validation_count = math.ceil(count / _TRACED_SCENES_PER_VALIDATION_SCENE)
        validation_count = min(validation_count, _MAX_VALIDATION_SCENES)
        validation += render_samples(
            replace(traced_series, unseen_kinds=True), validation_count, cache
        )
    return training, validation


def _build_model(
    design: Design, weights_file: Path | None, backbone_file: Path | None, seed: int
) -> "PinModel":
    import torch

    from models.networks.model import PinModel
    from models.networks.paper import ResNetBackbone
    from models.weights import Weights

    torch.manual_seed(seed)
    model = (
        PinModel.from_weights(Weights.from_file(weights_file)) if weights_file else PinModel(design)
    )
    if design not in (Design(), model.design):
        raise SetupError(f"{weights_file} is {model.design}; --start cannot change that")
    if backbone_file:
        if not isinstance(model.rcnn.backbone, ResNetBackbone):
            raise SetupError("--backbone is for --size paper")
        model.rcnn.backbone.load_resnet50(backbone_file)
    return model


def _save_weights(
    model: "PinModel", training: list["Sample"], validation: list["Sample"], file: Path
) -> None:
    """Exports `model` to `file`, with 8-bit graphs if they are accurate enough on `validation`."""
    from models.networks.export import export_weights
    from models.networks.quantized_export import add_quantized_graphs

    weights = export_weights(model)
    if weights.graphs:
        weights, difference = add_quantized_graphs(weights, training, validation)
        prefix = "" if difference.is_small else "the weights stay in float32, since "
        print_error(f"{prefix}in 8 bits {difference}")
    weights.write_file(file)


def _print_comparison(old_file: Path, new_file: Path, validation: list["Sample"]) -> None:
    from models.detection.detector import Detector
    from service.training.comparison import compare_weights, find_regressions

    old, new = compare_weights(
        Detector.from_file(old_file), Detector.from_file(new_file), validation
    )
    rows = [
        [title, f"{getattr(old, field):.3g}", f"{getattr(new, field):.3g}"]
        for field, title in _SCORE_TITLES.items()
    ]
    title = f"{len(validation)} held-out frames with {old.pin_count} pins"
    with redirect_stdout(sys.stderr):  # standard output has only the path of the new weights
        print_table(title, ["", "before", "new"], rows)
    if regressions := find_regressions(old, new):
        print_error(f"warning: the new weights {' and '.join(regressions)}: keep those in use")


@contextmanager
def show_training_progress() -> Iterator[Callable[["Progress"], None]]:
    """Yields a callback that updates a progress bar and prints each validation loss."""
    start_time = time.monotonic()
    with create_progress_display() as display:
        task = display.add_task("preparing", total=None)

        def on_progress(progress: "Progress") -> None:
            stage, step, step_count, loss = progress
            display.update(task, description=stage, completed=step, total=step_count)
            if loss is not None:
                print_error(
                    f"{stage} step {step}/{step_count}: validation loss "
                    f"{loss:.3f} after {time.monotonic() - start_time:.0f} s"
                )

        yield on_progress


def _create_pseudo_labels(
    directory: Path, line: "LineConfig", weights_file: Path | None
) -> list["Sample"]:
    from models.detection.detector import Detector
    from service.training.pseudo_labels import label_recording

    samples = label_recording(directory, line, Detector.from_file(weights_file))
    pin_count = sum(len(sample.ellipses) for sample in samples)
    print_error(f"{pin_count} pins in {len(samples)} frames are model-labelled")
    return samples


def read_labeled_samples(directory: Path, label: str | None) -> list["Sample"]:
    """Reads a Labelme directory, and prints a warning for each invalid shape."""
    from service.training.labelme import read_dataset

    dataset = read_dataset(directory, label)
    for warning in dataset.warnings:
        print_error(f"left out: {warning}")
    if not any(len(sample.ellipses) for sample in dataset.samples):
        suffix = f" labelled {label!r}" if label else ""
        raise SetupError(f"{directory} holds no usable pin{suffix}")
    return dataset.samples


def render_samples(series: "Series | TracedSeries", count: int, cache: Path) -> list["Sample"]:
    """Returns the samples of the first `count` scenes of `series`, showing a progress bar."""
    from service.training.simulated import load_simulated_samples

    if not count:
        return []
    with create_progress_display() as display:
        task = display.add_task("rendering", total=count)
        return load_simulated_samples(
            series, count, cache, lambda ready_count: display.update(task, completed=ready_count)
        )
