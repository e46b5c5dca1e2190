"""The paper's Tables 1 and 2 on the `fast` size: each variant's R-CNN alone, at one budget.

The optional argument is the index of training steps (default: 1500).
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from models.architecture import Design
from models.detection.detector import Detector
from models.detection.metrics import compute_metrics
from models.networks.model import PinModel
from models.runtime.torch_backend import create_torch_runtime
from models.training.loop import Hyperparameters, TrainingRun
from models.training.split import has_pins, split_samples
from models.weights import Weights
from service.training.evaluation import evaluate_samples
from service.training.simulated import Series, load_simulated_samples

VARIANTS = {
    "no extension, smooth L1 (baseline)": Design(extension=False, loss="smooth-l1"),
    "extension, smooth L1 (Ellipse R-CNN)": Design(loss="smooth-l1"),
    "no extension, combined loss": Design(extension=False),
    "extension, combined loss (shipped)": Design(),
    "no extension, Gaussian angle": Design(extension=False, loss="gaussian"),
    "no extension, KLD": Design(extension=False, loss="kld"),
    "extension, combined loss, R-FCN head": Design(head="rfcn"),
}
RATIO_METRICS = ["mean_iou", "ap", "ap_80", "ap_90", "ap_angle", "f1", "reliability"]
ERROR_METRICS = ["position_px", "radius_px", "angle_deg"]

if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 1500
    cache = Path("runs/cache")
    samples = load_simulated_samples(Series(0, 1), 14_000, cache, lambda _: None)
    training, validation = split_samples(samples, has_pins)
    test_samples = load_simulated_samples(Series(1000, 0), 250, cache, lambda _: None)
    print("| variant |", " | ".join(RATIO_METRICS + ERROR_METRICS), "|")
    for index, (name, design) in enumerate(VARIANTS.items()):
        torch.manual_seed(0)
        (directory := Path(f"runs/tables-{steps}/{index}")).mkdir(parents=True, exist_ok=True)
        model = PinModel(design)
        run = TrainingRun(Hyperparameters(), directory)
        run.train_pin_model(model, training, validation, rcnn_steps=steps, refiner_steps=0)
        detector = Detector(
            replace(Weights(design, {}), gate_score=0.0), create_torch_runtime(model)
        )
        results = evaluate_samples(detector, test_samples, "clean", 20, use_refiner=False)
        row = compute_metrics(results, 0.5, 0.9)
        cells = [f"{100 * row[key]:.1f}" for key in RATIO_METRICS] + [
            f"{row[key]:.1f}" for key in ERROR_METRICS
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
