"""The real GPU process and its clients. It runs on the CPU, and on a GPU if there is one."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from models.detection.detector import Detector
from models.runtime.backends import create_onnx_runtime, find_missing_cuda_dependency
from models.runtime.reference_frame import render_reference_frame
from service.config.line import load_line
from service.errors import InputError, ModelError
from service.runtime.gpu import channel, client, process, supervisor
from service.runtime.gpu.client import GpuClient
from service.runtime.gpu.engine import BatchingEngine
from service.runtime.gpu.supervisor import GpuSupervisor
from service.runtime.supervisor import Supervisor
from tests.support import gpu_engines
from tests.support.images import create_line_and_chain
from tests.support.pins import assert_same_pins
from tests.support.serving import TIMEOUT_S, wait_until

pytestmark = pytest.mark.live
NEEDS_GPU = pytest.mark.skipif(bool(find_missing_cuda_dependency()), reason="needs a GPU")
CPU_NAME = "onnxruntime-8bit"
SIZE = 640, 512
FRAME = render_reference_frame(SIZE)


@pytest.fixture
def start_gpu(monkeypatch, detector):
    """Returns a function that starts a `GpuSupervisor`. No timeout depends on the CPU's speed."""
    monkeypatch.setattr(Detector, "from_file", lambda path: detector)
    monkeypatch.setattr(client, "_PROGRAM_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(channel, "_OPEN_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(supervisor, "_START_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(supervisor, "_HEARTBEAT_TIMEOUT_S", TIMEOUT_S)
    with ExitStack() as cleanup:
        yield lambda load_engine=gpu_engines.load_fake_engine: cleanup.enter_context(
            closing(GpuSupervisor(load_engine))
        )


def mark_frame(first_pixel):
    image = FRAME.copy()
    image[0, 0] = first_pixel
    return image


def wait_for_gpu(gpu_client):
    """Sends frames until one is processed by the GPU process. Every result must have all pins."""

    def detect_once():
        try:
            assert len(gpu_client(FRAME)) == 4
        except InputError:
            assert gpu_client._device != "auto"
        return gpu_client.name != CPU_NAME

    wait_until(detect_once)
    assert gpu_client.note is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_lines_get_their_own_pins_while_another_grows_its_slots(
    start_gpu, detector, monkeypatch, device
):
    def detect_on_gpu(gpu_client, image):
        """Returns the first result that is not the CPU's."""
        return wait_until(lambda: gpu_client(image))

    monkeypatch.setattr(client, "INITIAL_SLOT_COUNT", 4)
    gpu = start_gpu(gpu_engines.load_small_engine)
    frame = render_reference_frame(size := (640, 1024))
    crowded = np.vstack([FRAME] * 2)
    images = [crowded, *(np.roll(frame, 20 * shift, 0) for shift in range(3))]
    gpu_clients = [GpuClient(gpu.endpoint, None, device, size) for _ in images]
    assert {gpu_client.name for gpu_client in gpu_clients} == {f"torch-{device}"}
    float32_detector = Detector(detector.weights, create_onnx_runtime(detector.weights))
    assert len(gpu_clients[0](crowded)) == 8  # from the CPU, because it overflows the slots
    assert [gpu_client._slot_count for gpu_client in gpu_clients] == [8, 4, 4, 4]
    for gpu_client in gpu_clients:
        gpu_client._cpu_detector = lambda image, expected: None
    with ThreadPoolExecutor(len(images)) as pool:
        for pins, image in zip(pool.map(detect_on_gpu, gpu_clients, images), images, strict=True):
            assert_same_pins(pins, float32_detector(image))


def test_batch_starts_at_once_with_the_frames_that_have_arrived():
    class BlockingRunner:
        max_batch_size = 4

        def upload_frame(self, image):
            return image

        def enqueue_batch(self, frames):
            batches.append(frames)
            may_finish.wait()
            return (-frame for frame in frames)

    batches = []
    may_finish = threading.Event()
    engine = BatchingEngine("fake", BlockingRunner())
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(engine, 1)]
        wait_until(lambda: batches)
        for count in range(1, 6):
            futures.append(pool.submit(engine, 1 + count))
            wait_until(lambda count=count: len(engine._pending) == count)
        may_finish.set()
    assert batches == [(1,), (2, 3, 4, 5), (6,)]
    assert [future.result() for future in futures] == [-1, -2, -3, -4, -5, -6]


@pytest.mark.parametrize("has_crashed", [True, False])
def test_lines_recover_from_a_failed_gpu_process(start_gpu, has_crashed):
    gpu = start_gpu()
    automatic, explicit = (GpuClient(gpu.endpoint, None, name, SIZE) for name in ("auto", "cuda"))
    wait_for_gpu(automatic)
    first_pid = gpu.pid
    if has_crashed:
        os.kill(first_pid, signal.SIGKILL)
    reason = "the GPU process ended" if has_crashed else "CUDA error: unspecified launch failure"
    with pytest.raises(InputError, match=f"^the device cuda cannot be used: {reason}$"):
        explicit(mark_frame(gpu_engines.CUDA_ERROR))
    wait_until(lambda: gpu.pid != first_pid)
    assert (len(automatic(FRAME)), automatic.name) == (4, CPU_NAME)
    assert automatic.note == "the CPU is used, because the GPU failed: the GPU process ended"
    wait_for_gpu(automatic)
    wait_for_gpu(explicit)


def test_timeout_is_never_an_empty_or_a_late_result(start_gpu, monkeypatch, caplog):
    gpu = start_gpu()
    automatic, explicit = (GpuClient(gpu.endpoint, None, name, SIZE) for name in ("auto", "cuda"))
    wait_for_gpu(automatic)
    os.kill(pid := gpu.pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(client, "_PROGRAM_TIMEOUT_S", 0.01)
        assert len(automatic(FRAME)) == 4
        with pytest.raises(InputError, match=r"no response in 0\.01 s"):
            explicit(np.zeros_like(FRAME))  # its late response has no pins
    os.kill(pid, signal.SIGCONT)
    wait_for_gpu(explicit)
    assert gpu.pid == pid

    key = explicit._idle_channels[-1].key
    with monkeypatch.context() as patch:
        patch.setattr(client, "_PROGRAM_TIMEOUT_S", 0.01)
        with pytest.raises(InputError, match="no response"):
            explicit(mark_frame(gpu_engines.HANG))

    def is_new_channel_blocked():
        with closing(channel.ClientChannel(gpu.endpoint, key, explicit._weights_file)) as retry:
            return not retry.wait_until_ready(0.5)

    wait_until(is_new_channel_blocked)
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "_HEARTBEAT_TIMEOUT_S", 0)
        wait_until(lambda: gpu.pid != pid)
    assert "the GPU process sent no heartbeat for 0 s" in caplog.messages
    wait_for_gpu(automatic)


def test_operation_past_its_timeout_counts_as_hung():
    server = process._Server(None)
    with server._watch_operation(TIMEOUT_S):
        assert not server.is_hung
    with server._watch_operation(-1):
        assert server.is_hung
    assert not server.is_hung


def test_failed_or_slow_load_does_not_affect_other_lines(start_gpu, detector):
    gpu = start_gpu()
    healthy = GpuClient(gpu.endpoint, None, "cuda", SIZE)
    pid = gpu.pid
    with pytest.raises(ModelError, match=r"^the device cuda:7 cannot be used: CUDA out of memory$"):
        GpuClient(gpu.endpoint, None, "cuda:7", SIZE)
    key = channel.EngineKey("weights", "cuda:8", SIZE, 16)
    with closing(channel.ClientChannel(gpu.endpoint, key, healthy._weights_file)) as loading:
        late = GpuClient(gpu.endpoint, None, "cuda", SIZE)
        assert [len(healthy(FRAME)), len(late(FRAME))] == [4, 4]
        assert (healthy.name, late.name, gpu.pid) == ("fake-cuda:0", "fake-cuda:0", pid)
        assert not loading.wait_until_ready(0)


def test_shared_file_falls_back_to_the_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(channel, "_SHARED_MEMORY_DIRECTORY", str(tmp_path / "missing"))
    with channel.create_shared_file(b"pixels") as file:
        assert os.pread(file.fileno(), 9, 0) == b"pixels"


def test_replacement_of_a_killed_worker_uses_the_same_gpu_process(start_gpu, tmp_path):
    def wait_for_valid_frame(restart_count):
        def poll_report():
            report = worker.receive_report(0.2)
            is_valid = report and report.measured and report.measured.result.valid
            is_current = worker.status.restarts == restart_count
            return is_valid and is_current and report.runtime == "fake-cuda:0"

        wait_until(poll_report)

    gpu = start_gpu()
    other_line = GpuClient(gpu.endpoint, None, "cuda", SIZE)
    pid = gpu.pid
    file, _ = create_line_and_chain(tmp_path, 1024, '[camera]\nsource = "simulator"\nfps = 2\n')
    worker = Supervisor(load_line(file), 1, tmp_path, gpu.endpoint)
    try:
        wait_for_valid_frame(0)
        os.kill(worker.status.pid, signal.SIGKILL)
        wait_for_valid_frame(1)
    finally:
        worker.stop_worker(0)
    assert (len(other_line(FRAME)), gpu.pid) == (4, pid)
