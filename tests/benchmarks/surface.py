"""Surface defect detection on unseen simulated chains, link by link as `serve` inspects them.

Arguments: the first seed and the number of chains (default: 5000 60).
"""

import sys

import numpy as np

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from models.detection.detector import Detector
from models.surface.inspector import SurfaceInspector
from service.config.line import LineConfig
from service.config.line_file import LineFile
from service.measurement.frame import measure_frame
from service.measurement.surface_defects import inspect_link

detector = Detector.from_file()
inspector = SurfaceInspector.load()
first_seed, chain_count = map(int, sys.argv[1:]) if sys.argv[1:] else (5000, 60)
is_detected = []  # for each damaged link
is_classified_correctly = []  # for each detected defect
is_false_positive = []  # for each defect-free link
for seed in range(first_seed, first_seed + chain_count):
    rng = np.random.default_rng(seed)
    camera = create_virtual_camera(
        (1024, 512), 1450, rng.uniform(1.7, 3), rng.normal(0, 0.1), complex(*rng.normal(0, 0.2, 2))
    )
    loop = LoopConfig(
        "roller", 100, rng.uniform(17, 28), 24, seed, pitches_per_frame=1, damaged_links=6
    )
    chain = RunningChain(loop, camera)
    tables = {"chain": {"kind": "roller", "pitch_mm": 100}, "calibration": {"file": "none"}}
    line = LineConfig("surface", LineFile.model_validate(tables), camera)
    inspected_links = set()
    for index in range(26):
        rendered = chain.render_frame(index)
        frame = Frame(rendered.image, "")
        result = measure_frame(frame, detector, line).result
        if (spacing_index := result.find_link_at(512, 256)) is None:
            continue
        pin = result.pins[spacing_index]
        distances_px = np.linalg.norm(rendered.rims.mean(1) - (pin.x, pin.y), axis=1)
        link = int(rendered.joints[distances_px.argmin()])
        if link in inspected_links:
            continue
        inspected_links.add(link)
        defect = inspect_link(frame, result, spacing_index, inspector)
        (is_detected if link in chain.damage_by_link else is_false_positive).append(
            defect is not None
        )
        if defect and link in chain.damage_by_link:
            is_classified_correctly.append(defect.kind == chain.damage_by_link[link])
print(
    f"{chain_count} chains: {np.mean(is_detected):.1%} of {len(is_detected)} defects detected, "
    f"{np.mean(is_classified_correctly):.1%} of those classified correctly"
)
print(f"{np.mean(is_false_positive):.2%} of {len(is_false_positive)} defect-free links flagged")
