"""`pinpitch surface` and `pinpitch train-surface`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from service.cli.frames import InputsArgument, OverlayOption, process_inputs
from service.cli.options import JsonOption, WeightsOption, print_table
from service.cli.train import WEIGHTS_FILE_NAME, RunDirectoryOption, show_training_progress
from service.errors import SetupError

if TYPE_CHECKING:
    from service.measurement.results import Surface


def find_defects(
    inputs: InputsArgument,
    as_json: JsonOption = False,
    overlay: OverlayOption = None,
    weights: WeightsOption = None,
    cropped: Annotated[bool, Option("--cropped", help="The part fills each image.")] = False,
) -> None:
    """Find cracks, corrosion and gouges along a chain or another long, narrow part."""
    from models.detection.detector import Detector
    from models.surface.inspector import SurfaceInspector
    from service.measurement.overlay import render_surface_overlay
    from service.measurement.surface_defects import inspect_surface

    inspector = SurfaceInspector.load(weights)
    detector = None if cropped else Detector.from_file()
    printer = None if as_json else _print_defects
    process_inputs(
        inputs,
        lambda: lambda frame: inspect_surface(frame, inspector, detector),
        printer,
        overlay,
        render_surface_overlay,
    )


def _print_defects(result: "Surface") -> None:
    rows = [
        [defect.kind, f"{defect.score:.2f}", f"{defect.start:.0f}", f"{defect.end:.0f}"]
        for defect in result.defects
    ]
    summary = result.reason or f"{len(rows)} defects"
    print_table(f"{result.source}: {summary}", ["class", "score", "start", "end"], rows)


def train_surface_weights(
    output_directory: RunDirectoryOption,
    directory: Annotated[
        Path | None, Argument(help="Holds an image directory per class; one is named sound.")
    ] = None,
    masks: Annotated[Path | None, Option(help="Defect masks, named like their images.")] = None,
    simulated: Annotated[int, Option(min=0, max=10**6, help="Simulated chain plates instead.")] = 0,
    test: Annotated[Path | None, Option(help="Class directories to score the result on.")] = None,
    steps: Annotated[int, Option(min=1)] = 3000,
    learning_rate: Annotated[float, Option("--rate", min=1e-6, max=1)] = 2e-3,
    threshold: Annotated[
        float, Option(min=0.01, max=1, help="The minimum score of a reported defect.")
    ] = 0.5,
    false_positive_cost: Annotated[
        float, Option("--caution", min=0, help="The cost of a false defect relative to a miss.")
    ] = 0.3,
    backbone: Annotated[Path | None, Option(help="ResNet-18 safetensors to start from.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31)] = 0,
) -> None:
    """Train surface weights. Run the same command again to resume it."""
    if (directory is None) == (not simulated):
        raise SetupError("give either a directory of classes or --simulated N")
    import torch

    from models.networks.export import export_weights
    from models.networks.surface_classifier import SurfaceModel
    from models.surface.inspector import SurfaceInspector
    from models.training.loop import Hyperparameters, TrainingRun
    from models.training.split import group_by_part, split_samples
    from service.measurement.surface_defects import compute_class_recall
    from service.training.surface_samples import read_surface_samples, simulate_surface_samples

    samples = (
        read_surface_samples(directory, masks)
        if directory
        else simulate_surface_samples(seed, simulated)
    )
    test_samples = read_surface_samples(test, None) if test else []
    # The defect-free class must have index 0.
    classes = sorted({(not sample.is_defect_free, sample.label) for sample in samples})
    torch.manual_seed(seed)
    model = SurfaceModel(tuple(label for _, label in classes), false_positive_cost, backbone)
    output_directory.mkdir(parents=True, exist_ok=True)
    groups = group_by_part(samples) if directory else None
    training, validation = split_samples(samples, lambda sample: sample.label, groups)
    hyperparameters = Hyperparameters(learning_rate=learning_rate, seed=seed)
    with show_training_progress() as on_progress:
        run = TrainingRun(hyperparameters, output_directory, on_progress)
        run.train_surface_model(model, training, validation, steps)
    weights = replace(export_weights(model), defect_score=threshold)
    weights.write_file(output_directory / WEIGHTS_FILE_NAME)
    print(output_directory / WEIGHTS_FILE_NAME)
    if test_samples:
        recalls = compute_class_recall(SurfaceInspector(weights), test_samples)
        accuracy = sum(recalls.values()) / len(recalls)
        title = f"balanced accuracy {accuracy:.3f} on {len(test_samples)} images"
        rows = [[label, f"{recall:.3f}"] for label, recall in recalls.items()]
        print_table(title, ["class", "recall"], rows)
