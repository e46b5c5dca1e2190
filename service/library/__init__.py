"""The names of the module `pinpitch`."""

from service.errors import ConflictError, InputError, ModelError, SetupError
from service.library.client import ApiError, Client
from service.library.measuring import ChainOptions, detect_pins, measure_photo, survey_video
from service.measurement.results import Detection, PhotoMeasurement
from service.measurement.survey_result import ChainSurvey

__all__ = [
    "ApiError",
    "ChainOptions",
    "ChainSurvey",
    "Client",
    "ConflictError",
    "Detection",
    "InputError",
    "ModelError",
    "PhotoMeasurement",
    "SetupError",
    "detect_pins",
    "measure_photo",
    "survey_video",
]
