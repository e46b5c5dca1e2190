"""`pinpitch evaluate`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from service.cli.options import (
    DEFAULT_PAINTED_FRACTION,
    JsonOption,
    LabelOption,
    StylesOption,
    WeightsOption,
    print_table,
)
from service.cli.train import read_labeled_samples, render_samples
from service.errors import SetupError


def evaluate_weights(
    directory: Annotated[Path | None, Argument(help="A directory of Labelme files.")] = None,
    label: LabelOption = None,
    simulated: Annotated[int, Option(min=0, max=10**5, help="Simulated images instead.")] = 0,
    traced: Annotated[
        int, Option(min=0, max=10**5, help="Ray-traced scenes instead, of pins not trained on.")
    ] = 0,
    styles: StylesOption = None,
    seed: Annotated[int, Option(min=0, help="The simulator's seed; training uses 0.")] = 1000,
    weights: WeightsOption = None,
    iou: Annotated[
        float, Option(min=0.5, max=1, help="The IoU threshold of F1, reliability and AP by angle.")
    ] = 0.9,
    min_diameter_px: Annotated[
        float, Option("--least-px", min=0, help="Ignore pins with a smaller diameter in pixels.")
    ] = 20,
    refiner: Annotated[bool, Option(help="Without it, the R-CNN is scored alone.")] = True,
    output_directory: Annotated[
        Path | None, Option("--out", help="Directory for plots and the worst images.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Score weights on labeled images, also under added noise and low light."""
    from models.detection.detector import Detector
    from models.detection.metrics import compute_metrics
    from service.training import evaluation
    from service.training.simulated import Series, TracedSeries, parse_pin_styles

    if sum(map(bool, (directory, simulated, traced))) != 1:
        raise SetupError("give either a Labelme directory, --simulated N or --traced N")
    series = (
        TracedSeries(seed, 0, unseen_kinds=True)
        if traced
        else Series(seed, 0, parse_pin_styles(styles), DEFAULT_PAINTED_FRACTION)
    )
    detector = Detector.from_file(weights)
    min_score = detector.weights.pin_score
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        if directory:
            samples = read_labeled_samples(directory, label)
        else:
            samples = render_samples(series, simulated or traced, Path(cache_directory))
        results = {
            name: evaluation.evaluate_samples(detector, samples, name, min_diameter_px, refiner)
            for name in evaluation.CONDITIONS
        }
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)
            evaluation.save_plots(results, iou, output_directory / "plots.png")
            evaluation.save_worst_images(
                samples, results["clean"], min_score, iou, output_directory
            )
    table = {name: compute_metrics(result, min_score, iou) for name, result in results.items()}
    if as_json:
        for name, column in table.items():
            print(json.dumps({"condition": name, **column}))
        return
    rows = [
        [key, *("-" if column[key] is None else f"{column[key]:.4g}" for column in table.values())]
        for key in table["clean"]
    ]
    title = f"{len(samples)} images; F1, reliability and AP by angle at IoU {iou}"
    print_table(title, ["", *table], rows)
