from dataclasses import replace

import numpy as np
import pytest
import torch

from models.architecture import Design
from models.detection.detector import Detector
from models.errors import ModelError
from models.geometry.pyramid import Pyramid
from models.networks.export import export_weights
from models.networks.model import PinModel
from models.runtime.backends import create_cpu_runtime
from models.training.crops import CropSampler
from models.training.image_store import HostImageStore, TensorImageStore
from models.training.loop import Hyperparameters, TrainingRun
from models.training.optimizer import Optimizer
from models.training.sample import Sample, SurfaceSample
from models.training.split import group_by_part, has_pins, split_samples
from models.training.tasks import DetectionTask
from service.training.simulated import Series

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def samples():
    series = Series(5, 1, painted=0.25)
    return [sample for index in range(12) for sample in series.render_samples(index)]


def create_model(design=None):
    torch.manual_seed(0)
    return PinModel(design or Design())


def test_an_interrupted_run_resumes_to_the_same_weights(samples, tmp_path, monkeypatch):
    monkeypatch.setattr("models.training.loop._MIN_CHECKPOINT_INTERVAL_STEPS", 5)
    monkeypatch.setattr("models.training.loop._VALIDATION_BATCHES", 2)

    def train_model(directory_name, on_progress=lambda _: None, seed=0):
        (directory := tmp_path / directory_name).mkdir(exist_ok=True)
        run = TrainingRun(Hyperparameters(batch_size=2, seed=seed), directory, on_progress)
        model = create_model()
        run.train_pin_model(model, samples, samples, rcnn_steps=9, refiner_steps=2)
        return model

    def interrupt_training(progress):
        if progress.step == 7:
            raise KeyboardInterrupt

    uninterrupted = train_model("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_model("interrupted", interrupt_training)
    reports = []
    resumed = train_model("interrupted", reports.append)
    assert reports[0].step == 6
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())
    # Equal weights would prove little if both runs had kept the state from before the interruption.
    final_states = [
        torch.load(tmp_path / name / "rcnn.checkpoint")["networks"]
        for name in ("interrupted", "uninterrupted")
    ]
    torch.testing.assert_close(*final_states)
    with pytest.raises(ModelError, match=r"other settings \(seed\)"):
        train_model("interrupted", seed=1)


@pytest.mark.parametrize(
    "design",
    [
        Design(extension=False, loss="smooth-l1"),
        Design(loss="kld"),
        Design(loss="gaussian", head="rfcn"),
        Design("paper"),
    ],
    ids=str,
)
def test_one_step_updates_every_parameter_of_each_design(samples, design):
    model = create_model(design)
    task = DetectionTask(model, [sample for sample in samples if len(sample.ellipses) > 1], 2)
    optimizer = Optimizer([model.rcnn], 1e-3)
    initial_parameters = [parameter.clone() for parameter in model.rcnn.parameters()]
    losses = task(np.random.default_rng(0))
    assert all(loss.isfinite() for loss in losses.values())
    assert losses["ellipse"] > 0
    optimizer.update_parameters(sum(losses.values()), 0.5)
    for old, new in zip(initial_parameters, model.rcnn.parameters(), strict=True):
        assert not torch.equal(old, new)


def test_the_paper_size_runs_in_the_detector(samples):
    weights = export_weights(create_model(Design("paper")))
    weights = replace(weights, gate_score=0.0, candidate_score=0.0)
    ellipses, scores = Detector(weights, create_cpu_runtime(weights)).find_candidates(
        samples[0].pyramid
    )
    assert ellipses.shape == (len(scores), 5)
    assert len(ellipses) > 0


@pytest.mark.parametrize("level", [0, 1])
def test_a_crop_transforms_labels_with_the_image(level):
    y, x = np.mgrid[:700, :900]
    image = (255 * np.clip(40.5 - np.hypot(x - 400.3, y - 350.7), 0, 1)).astype(np.uint8)
    sample = Sample(Pyramid(image), np.array([[400.3, 350.7, 40, 40, 0]]))
    crops, targets = CropSampler([sample], level, CPU).sample_batch(np.random.default_rng(0), 30)
    checked_count = 0
    for crop, center in zip(crops.numpy(), targets.ellipses[:, 0, :2].numpy(), strict=True):
        if 50 < center.min() <= center.max() < len(crop) - 50:
            centroid = np.argwhere(crop > crop.max() / 2).mean(0)[::-1] + 0.5
            assert centroid == pytest.approx(center, abs=0.25)
            checked_count += 1
    assert checked_count > 3


def test_the_gpu_image_store_samples_like_the_host_store():
    rng = np.random.default_rng(0)
    shapes = (61, 90), (40, 33), (61, 90)
    pyramids = [Pyramid(rng.integers(0, 256, shape, np.uint8)) for shape in shapes] * 2
    indexes = np.arange(12) % len(pyramids)
    levels = np.arange(12) // 4
    to_source = rng.normal(0, (1, 1, 8), (12, 2, 3))
    points = torch.from_numpy(rng.uniform(-3, 30, (12, 9, 7, 2)).astype(np.float32))
    host, tensor = (
        (
            store.warp_images(indexes, levels, to_source, (20, 14)).float(),
            store.sample_points(indexes, torch.from_numpy(levels), points).float(),
        )
        for store in (HostImageStore(pyramids, CPU), TensorImageStore(pyramids, CPU))
    )
    torch.testing.assert_close(tensor, host, atol=1, rtol=0)


def test_copies_of_a_frame_stay_on_one_side_of_the_split(samples):
    training, validation = split_samples(samples * 3, has_pins)
    assert len(training) + len(validation) == 36
    assert any(len(sample.ellipses) for sample in validation)
    assert not set(map(id, training)) & set(map(id, validation))


def test_two_exposures_of_one_part_stay_on_one_side_of_the_split():
    textures = np.random.default_rng(0).uniform(40, 120, (10, 16, 16)).repeat(4, 1).repeat(4, 2)
    samples = [
        SurfaceSample(Pyramid((texture * gain).astype(np.uint8)), "sound", True)
        for gain in (1.0, np.linspace(1.2, 2, 64))
        for texture in textures
    ]
    _, validation = split_samples(samples, lambda sample: sample.label, group_by_part(samples))
    validation_ids = set(map(id, validation))
    indexes = [index for index, sample in enumerate(samples) if id(sample) in validation_ids]
    assert len(indexes) == 4
    assert [index + 10 for index in indexes[:2]] == indexes[2:]
