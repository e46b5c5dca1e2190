"""Recall and precision of each search, on ray-traced scenes with kinds of pin that none trained on.

The optional arguments are the number of scenes (default 100) and their seed (default 2000).
"""

import sys
from functools import partial

import numpy as np

from models.detection.detector import Detector
from models.detection.metrics import compute_metrics, match_detections
from models.detection.photo_search import PhotoDetector
from service.parallel import map_in_processes
from service.training.simulated import TracedSeries

MIN_DIAMETER_PX = 12
MIN_IOU = 0.5


def compare_searches(seed, index):
    sample = TracedSeries(seed, 0, unseen_kinds=True).render_samples(index)[0]
    photo_detector = PhotoDetector(detector := Detector.from_file())
    searches = {
        "a line's": detector,
        "a photo's, without the oblique weights": photo_detector.search_photo,
        "a photo's": photo_detector,
    }
    detections = {name: search(sample.pyramid) for name, search in searches.items()}
    return {
        name: match_detections(pins.ellipses, pins.score, sample, MIN_DIAMETER_PX)
        for name, pins in detections.items()
    }


def main(scene_count=100, seed=2000):
    scenes = list(map_in_processes(partial(compare_searches, seed), range(scene_count), 5))
    for name in scenes[0]:
        comparisons = [scene[name] for scene in scenes]
        pin_count = np.sum([len(comparison.truth) for comparison in comparisons])
        metrics = compute_metrics(comparisons, 0.5, MIN_IOU)
        print(
            f"{name}: {pin_count} pins, "
            f"recall {metrics['recall']:.3f}, precision {metrics['precision']:.3f}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
