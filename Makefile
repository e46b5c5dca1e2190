BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Wheels only: a library with no build for this platform is an error, not an hour of compiling.
# The exception is a small, pure-Python dependency of the tests.
INSTALL := $(UV) pip install --quiet --python .venv --only-binary :all: --no-binary greenery
INSTALL_PINNED := $(INSTALL) --constraint constraints.txt --editable
PRODUCER := .producers/genicam/TLSimu.cti
# Tests start hundreds of processes, which should not each compile the modules again.
PYTEST := env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 UV=$(abspath $(UV)) $(BIN)/pytest
BENCHMARK := $(BIN)/python -m tests.benchmarks

.PHONY: demo test lint test-live test-offline test-install install install-torch install-dev benchmark endurance tables weights oblique-weights plate-weights surface-weights gpu-run

# torch takes 5 GB, and the demo has a use for it only where there is an NVIDIA GPU.
demo: $(if $(shell command -v nvidia-smi),install-torch,install)
	$(BIN)/pinpitch demo

test: install-dev
	$(MAKE) --no-print-directory --jobs 3 --output-sync test-live lint test-offline

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice -n 19 $(BIN)/mypy
	$(BIN)/lint-imports

# A running service uses CPU for as long as its test lasts, so these tests get priority.
test-live: install-dev
	$(PYTEST) --numprocesses 2 --dist loadfile -m live

test-offline: install-dev
	nice -n 19 $(PYTEST) --numprocesses 2 --dist loadfile -m 'not live and not install'

test-install: install-dev
	$(PYTEST) -m install tests/test_install.py

install: .venv/installed
install-torch: .venv/installed-torch
install-dev: .venv/installed-dev $(PRODUCER)

# It runs in / because a version manager's python3 may refuse this directory's .python-version.
.uv/bin/uv:
	@(cd / && python3 -m venv "$(CURDIR)/.uv") && .uv/bin/pip install --quiet --only-binary :all: uv \
	|| { echo "pinpitch needs uv: install it as https://docs.astral.sh/uv/ describes" >&2; exit 1; }

# uv uses an installed interpreter of the version in .python-version, or downloads one.
.venv/pyvenv.cfg: .python-version | $(UV)
	@$(UV) venv --quiet --clear .venv \
	|| { echo "pinpitch needs Python $$(cat $<), which uv could neither find nor download: install python$$(cat $<)" >&2; exit 1; }

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL_PINNED) .
	touch $@

.venv/installed-torch: .venv/installed
	$(INSTALL_PINNED) '.[torch]'
	touch $@

.venv/installed-tracing: .venv/installed-torch
	$(INSTALL_PINNED) '.[tracing]'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL_PINNED) '.[dev,pool,postgresql,torch,tracing]'
	touch $@

# The GenICam committee's simulated camera is a plain shared library. It was last shipped in this
# release, whose newest wheel is for Python 3.13, and not for Linux on ARM.
$(PRODUCER): | .venv/installed
	-$(INSTALL) --no-deps --python-version 3.13 --target .producers genicam==1.5.0

benchmark: install-dev
	$(BENCHMARK).speed
	$(BENCHMARK).interfaces
	$(BENCHMARK).video
	$(BENCHMARK).sizing
	$(BENCHMARK).slow_lines
	$(BENCHMARK).history
	$(BENCHMARK).register
	$(BENCHMARK).tracking
	$(BENCHMARK).plant
	$(BENCHMARK).photo_search
	$(BENCHMARK).surface
	$(BENCHMARK).fine_tuning
	$(BENCHMARK).self_training

endurance: install-dev
	$(BENCHMARK).work_log
	$(BENCHMARK).endurance

tables: install-torch
	$(BENCHMARK).paper_tables

# A short first run finds the false detections that the refiner learns to reject.
# With `--jobs 2`, the R-CNN and the refiner train side by side. A stopped run resumes.
TRAIN := OMP_NUM_THREADS=1 $(BIN)/pinpitch train --cache runs/cache --simulated 10000 --traced 11000 --close-ups 7000
weights: runs/final/weights.safetensors
	cp $< models/fast.safetensors

runs/scout/weights.safetensors: | .venv/installed-tracing
	$(TRAIN) --rcnn-steps 3500 --refiner-steps 0 --out $(@D)

runs/rcnn/weights.safetensors: runs/scout/weights.safetensors
	$(TRAIN) --batch 24 --rcnn-steps 40000 --refiner-steps 0 --start $< --out $(@D)

runs/refiner/weights.safetensors: runs/scout/weights.safetensors
	$(TRAIN) --batch 24 --rcnn-steps 0 --refiner-steps 50000 --start $< --out $(@D)

runs/final/weights.safetensors: runs/rcnn/weights.safetensors runs/refiner/weights.safetensors
	$(TRAIN) --rcnn-steps 0 --refiner-steps 0 --start $< --start-refiner $(word 2,$^) --out $(@D)

oblique-weights: | .venv/installed-tracing
	OMP_NUM_THREADS=1 $(BIN)/pinpitch train --cache runs/cache --simulated 1500 --traced 2500 --close-ups 1500 --seed 1 \
	--batch 24 --rate 0.0007 --rcnn-steps 4000 --refiner-steps 7000 --start models/fast.safetensors --out runs/oblique
	$(BIN)/python -c "from models.weights import *; Weights.from_file(Path('runs/oblique/weights.safetensors')).to_graphs_only().write_file(SHIPPED_OBLIQUE_WEIGHTS_PATH)"

plate-weights: | .venv/installed-tracing
	OMP_NUM_THREADS=1 $(BIN)/pinpitch train-plates --cache runs/cache --out runs/plates
	cp runs/plates/weights.safetensors models/plates.safetensors

# Validates and benchmarks a GPU once, then trains for ten minutes. Repeat it to resume.
gpu-run: runs/gpu-benchmark.txt
	timeout 600 $(MAKE) --jobs 2 weights || test $$? = 124

runs/gpu-benchmark.txt: | .venv/installed-tracing
	mkdir -p $(@D)
	$(BIN)/pinpitch doctor --device cuda
	$(BENCHMARK).gpu > $@.partial
	mv $@.partial $@

surface-weights: install-torch
	OMP_NUM_THREADS=1 $(BIN)/pinpitch train-surface --simulated 14000 --steps 11000 --caution 2 --threshold 0.9 --out runs/surface
	cp runs/surface/weights.safetensors models/surface.safetensors
