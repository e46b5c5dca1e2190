"""The training loop, with validation, checkpoints and exact resume."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from models.atomic_file import write_atomically
from models.errors import ModelError
from models.networks.model import PinModel, select_device
from models.networks.plate_classifier import PlateClassifier
from models.networks.surface_classifier import SurfaceModel
from models.training.optimizer import Optimizer
from models.training.plate_task import PlateTask
from models.training.precision import has_bfloat16
from models.training.sample import Sample, SurfaceSample
from models.training.surface_task import SurfaceTask
from models.training.tasks import DetectionTask, RefinerTask, TrainingTask

_VALIDATION_BATCHES = 16
_CHECKPOINTS_PER_STAGE = 20
_MIN_CHECKPOINT_INTERVAL_STEPS = 50
_MAX_CHECKPOINT_INTERVAL_STEPS = 500


@dataclass(frozen=True)
class Hyperparameters:
    batch_size: int = 16
    learning_rate: float = 3e-3  # the peak of the schedule
    seed: int = 0


class Progress(NamedTuple):
    stage: str
    step: int
    step_count: int
    validation_loss: float | None  # None except at the steps that save a checkpoint


@dataclass(frozen=True)
class TrainingRun:
    """Trains a model in place, in stages. Each stage ends at its lowest validation loss.

    A stage saves `STAGE.checkpoint` in `checkpoint_directory`, and resumes from it if it exists.
    """

    hyperparameters: Hyperparameters
    checkpoint_directory: Path
    on_progress: Callable[[Progress], None] = lambda _: None

    def train_pin_model(
        self,
        model: PinModel,
        training: Sequence[Sample],
        validation: Sequence[Sample],
        rcnn_steps: int,
        refiner_steps: int,
    ) -> None:
        """Trains the R-CNN and the gate for `rcnn_steps`, then the refiner for `refiner_steps`."""
        model.to(select_device())
        batch_size = self.hyperparameters.batch_size
        settings = asdict(model.design) | {
            "pictures": len(training),
            "steps": (rcnn_steps, refiner_steps),
        }
        tasks: Iterable[TrainingTask]
        if rcnn_steps:
            tasks = (DetectionTask(model, part, batch_size) for part in (training, validation))
            self._train_stage("rcnn", [model.rcnn, model.gate], tasks, rcnn_steps, settings)
        if refiner_steps:
            tasks = (RefinerTask(model, part, batch_size) for part in (training, validation))
            self._train_stage("refiner", [model.refiner], tasks, refiner_steps, settings)

    def train_plate_model(
        self,
        model: PlateClassifier,
        training: Sequence[Sample],
        validation: Sequence[Sample],
        step_count: int,
    ) -> None:
        model.to(select_device())
        batch_size = self.hyperparameters.batch_size
        settings = {"pictures": len(training), "steps": step_count}
        tasks = (PlateTask(model, part, batch_size) for part in (training, validation))
        self._train_stage("plates", [model], tasks, step_count, settings)

    def train_surface_model(
        self,
        model: SurfaceModel,
        training: Sequence[SurfaceSample],
        validation: Sequence[SurfaceSample],
        step_count: int,
    ) -> None:
        model.to(select_device())
        batch_size = self.hyperparameters.batch_size
        settings = {"classes": model.classes, "pictures": len(training), "steps": step_count}
        tasks = (SurfaceTask(model, part, batch_size) for part in (training, validation))
        self._train_stage("surface", [model], tasks, step_count, settings)

    def _train_stage(
        self,
        name: str,
        networks: list[nn.Module],
        tasks: Iterable[TrainingTask],
        step_count: int,
        settings: dict[str, Any],
    ) -> None:
        """Trains `networks` up to `step_count`. A checkpoint must have the same `settings`.

        `tasks` lazily yields the training and the validation task. Building them can be slow, so
        a stage that is already complete does not consume it.
        """
        file = self.checkpoint_directory / f"{name}.checkpoint"
        stage = _Stage(networks, self.hyperparameters, settings)
        if file.exists():
            stage.load_checkpoint(file)
        if stage.step < step_count:
            training_task, validation_task = tasks
        interval = max(step_count // _CHECKPOINTS_PER_STAGE, _MIN_CHECKPOINT_INTERVAL_STEPS)
        interval = min(interval, _MAX_CHECKPOINT_INTERVAL_STEPS)
        while stage.step < step_count:
            stage.train_batch(training_task, step_count)
            validation_loss = None
            if stage.step % interval == 0 or stage.step == step_count:
                validation_loss = stage.run_validation(validation_task)
                stage.save_checkpoint(file)
            self.on_progress(Progress(name, stage.step, step_count, validation_loss))
        stage.restore_best_state()


class _Stage:
    """The state of one training stage: everything that its checkpoint stores."""

    def __init__(
        self, networks: list[nn.Module], hyperparameters: Hyperparameters, settings: dict[str, Any]
    ) -> None:
        self._networks = nn.ModuleList(networks)
        self._seed = hyperparameters.seed
        self._settings = {
            "batch": hyperparameters.batch_size,
            "rate": hyperparameters.learning_rate,
            "seed": hyperparameters.seed,
            **settings,
        }
        self._optimizer = Optimizer(networks, hyperparameters.learning_rate)
        self._device = next(self._networks.parameters()).device
        self._best_loss = np.inf
        self._best_state = self._networks.state_dict()
        self.step = 0

    def train_batch(self, task: TrainingTask, step_count: int) -> None:
        self._networks.train()
        loss = torch.stack(list(self._compute_losses(task, self.step).values())).sum()
        if not loss.isfinite():
            raise ModelError(f"the loss is not finite at step {self.step}: try a lower rate")
        self._optimizer.update_parameters(loss, self.step / step_count)
        self.step += 1

    def run_validation(self, task: TrainingTask) -> float:
        """Returns the mean loss per batch, and keeps the networks' state if it is the lowest yet."""
        self._networks.eval()
        with torch.no_grad():
            batches = [self._compute_losses(task, index) for index in range(_VALIDATION_BATCHES)]
        loss = sum(term.item() for losses in batches for term in losses.values()) / len(batches)
        if loss < self._best_loss:
            self._best_loss = loss
            self._best_state = copy.deepcopy(self._networks.state_dict())
        return loss

    def restore_best_state(self) -> None:
        self._networks.load_state_dict(self._best_state)

    def save_checkpoint(self, file: Path) -> None:
        checkpoint = {
            "networks": self._networks.state_dict(),
            "optimiser": self._optimizer.get_state(),
            "run": self._settings,
            "step": self.step,
            "least": self._best_loss,
            "best": self._best_state,
        }
        with write_atomically(file) as temporary_file:
            torch.save(checkpoint, temporary_file)

    def load_checkpoint(self, file: Path) -> None:
        checkpoint = torch.load(file, self._device, weights_only=True)
        saved_settings = checkpoint["run"]
        changed = [key for key, value in self._settings.items() if saved_settings.get(key) != value]
        if changed:
            raise ModelError(
                f"{file} is from a run with other settings ({', '.join(changed)}): "
                "repeat those to resume it, or choose another output directory"
            )
        self._networks.load_state_dict(checkpoint["networks"])
        self._optimizer.load_state(checkpoint["optimiser"])
        self.step = checkpoint["step"]
        self._best_loss = checkpoint["least"]
        self._best_state = checkpoint["best"]

    def _compute_losses(self, task: TrainingTask, batch_index: int) -> dict[str, torch.Tensor]:
        # Each batch has its own seed, so resuming a run does not change its batches.
        torch.manual_seed(self._seed * 2**32 + batch_index)
        with torch.autocast(self._device.type, torch.bfloat16, has_bfloat16(self._device)):
            return task(np.random.default_rng((self._seed, batch_index)))
