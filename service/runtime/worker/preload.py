"""Imported only by the fork server of a station with several cameras, whose workers then share the
memory of their libraries and of the shipped networks. It must load no camera driver and no GPU."""

import gc
from contextlib import suppress

import service.runtime.worker.process  # noqa: F401
from models.detection.loading import preload_shipped_detector
from models.errors import ModelError
from service.parallel import configure_frame_processing

configure_frame_processing()  # a worker would wait forever for OpenCV's threads, which a fork omits
with suppress(ModelError):  # each worker then reports it
    preload_shipped_detector()
gc.freeze()  # a collection would write to the shared pages, and so copy them
