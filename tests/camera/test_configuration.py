"""Tests camera configuration against the vendors' GenICam descriptions of real cameras."""

import pytest

from camera.errors import InputError
from camera.genicam.configuration import CameraSettings, configure_camera
from camera.genicam.features import Features
from camera.genicam.transport import check_transport
from tests.camera.descriptions import DESCRIPTION_DIRECTORY, DescribedCamera

pytestmark = pytest.mark.skipif(
    not DESCRIPTION_DIRECTORY.is_dir(), reason=f"needs the descriptions in {DESCRIPTION_DIRECTORY}"
)

ACE = "Basler-acA1300-30gm"
ACE_2 = "Basler-a2A2600-20gmBAS"
BLACKFLY_S = "FLIR-BFS-PGE-13Y3M"


def load_camera(name):
    return DescribedCamera(DESCRIPTION_DIRECTORY / f"{name}.xml.gz")


@pytest.fixture(params=sorted(DESCRIPTION_DIRECTORY.glob("*.xml.gz")), ids=lambda file: file.name)
def camera(request):
    return DescribedCamera(request.param)


def apply_settings(camera, **settings):
    return configure_camera(Features(camera.nodes), CameraSettings(**settings))


def read_feature(camera, *names):
    return next(camera.nodes.get_node(name).value for name in names if camera.nodes.has_node(name))


def test_every_camera_accepts_exposure_gain_rate_region_and_trigger(camera):
    nodes = camera.nodes
    apply_settings(camera, trigger="Software")
    assert (nodes.TriggerMode.value, nodes.TriggerSource.value) == ("On", "Software")
    apply_settings(camera, trigger="Line1")
    assert (nodes.TriggerMode.value, nodes.TriggerSource.value) == ("On", "Line1")
    assert nodes.TriggerSelector.value == "FrameStart"

    apply_settings(camera, region=[1024, 768, 1024, 768])
    result = apply_settings(
        camera, region=[100, 50, 1500, 901], fps=25, exposure_us=3510, gain_db=6
    )
    assert nodes.TriggerMode.value == "Off"
    assert read_feature(camera, "ExposureTime", "ExposureTimeAbs") == pytest.approx(3510, abs=17)
    rate = read_feature(camera, "AcquisitionFrameRate", "AcquisitionFrameRateAbs")
    assert rate == pytest.approx(25)
    for enable_feature in "AcquisitionFrameRateEnable", "AcquisitionFrameRateEnabled":
        assert not nodes.has_node(enable_feature) or read_feature(camera, enable_feature)
    assert (nodes.OffsetX.value, nodes.OffsetY.value) == (96, 48)
    rows = range(nodes.OffsetY.value, 1536)[: nodes.Height.value][result.crop[0]]
    columns = range(nodes.OffsetX.value, 2048)[: nodes.Width.value][result.crop[1]]
    assert (columns, rows) == (range(100, 1600), range(50, 951))
    if nodes.has_node("Gain"):
        assert (nodes.Gain.value, result.notes) == (pytest.approx(6, abs=0.01), ())
    else:
        (note,) = result.notes
        assert "no Gain in dB" in note and "set GainRaw (300 to 850)" in note


def test_every_camera_reports_unreachable_frame_rate(camera):
    if camera.nodes.has_node("BslResultingAcquisitionFrameRate"):  # it accepts any rate
        camera.set_register("ResultingFrameRate", 12_500)  # a period in µs
    (note,) = apply_settings(camera, fps=500).notes
    assert "not 500" in note


def test_zero_gain_sets_minimum_raw_gain_and_rounded_exposure_is_reported():
    camera = load_camera(ACE)
    notes = apply_settings(camera, gain_db=0, exposure_us=500).notes
    assert (camera.nodes.GainRaw.value, notes) == (300, ("ExposureTimeAbs is 490, not 500",))


@pytest.mark.parametrize("name", [ACE, ACE_2])
def test_trigger_under_another_selector_is_disabled(name):
    nodes = (camera := load_camera(name)).nodes
    nodes.TriggerSelector.value = other_selector = nodes.TriggerSelector.symbolics[0]
    nodes.TriggerMode.value = "On"
    apply_settings(camera, trigger="Line1")
    assert (nodes.TriggerSelector.value, nodes.TriggerMode.value) == ("FrameStart", "On")
    nodes.TriggerSelector.value = other_selector
    assert nodes.TriggerMode.value == "Off"


def test_trigger_overlap_is_preserved_and_trigger_overrides_frame_rate():
    camera = load_camera("PGR_GS3_U3_51S5M")
    notes = apply_settings(
        camera, features=[{"TriggerOverlap": "ReadOut"}], trigger="Line0", fps=9
    ).notes
    assert camera.nodes.TriggerOverlap.value == "ReadOut"
    assert notes == ("camera.fps has no effect: the trigger sets the rate",)
    apply_settings(camera, trigger="Line0")
    assert camera.nodes.TriggerOverlap.value == "ReadOut"


def test_trigger_source_is_set_while_trigger_is_disabled():
    nodes = (camera := load_camera(BLACKFLY_S)).nodes
    nodes.TriggerMode.value = "On"
    camera.lock_while("TriggerSource_Lck", "TriggerMode_Val")
    apply_settings(camera, trigger="Line2")
    assert (nodes.TriggerMode.value, nodes.TriggerSource.value) == ("On", "Line2")


def test_additional_features_are_set_in_order_and_overrides_are_reported():
    nodes = (camera := load_camera(ACE_2)).nodes
    features = [
        {"UserSetSelector": "UserSet1", "UserSetLoad": True, "ExposureTime": 7000},
        {"LineSelector": "Line2", "LineInverter": True},
        {"LineSelector": "Line3", "LineInverter": False},
    ]
    notes = apply_settings(camera, features=features, exposure_us=700).notes
    assert notes == ("ExposureTime is 700, not 7000",)
    for line, inverted in ("Line2", True), ("Line3", False):
        nodes.LineSelector.value = line
        assert nodes.LineInverter.value is inverted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": [{"Strobe": 1}]}, "has no Strobe"),
        ({"features": [{"GainRaw": 9000}]}, "GainRaw = 9000: it takes 300 to 850"),
        ({"features": [{"GainRaw": "high"}]}, "it takes a number"),
        ({"features": [{"ReverseX": "no"}]}, "it takes true or false"),
        ({"features": [{"UserSetLoad": False}]}, "it is a command"),
        ({"features": [{"Root": 1}]}, "it takes no value"),
        ({"trigger": "Line0"}, "TriggerSource = Line0: it takes one of Software, Line1"),
        ({"region": [1040, 0, 1024, 768]}, "refuses Width = 2064"),
    ],
)
def test_rejected_setting_error_lists_valid_values(settings, message):
    with pytest.raises(InputError, match=message):
        apply_settings(load_camera(ACE), **settings)


def test_packet_size_is_checked_against_route_mtu(monkeypatch):
    features = Features((camera := load_camera(ACE)).nodes)
    camera.set_register("GevSCPSPacketSize", 9000)
    assert check_transport("GEV", features, features, 8).passed is None
    camera.set_register("GevCurrentIPAddress", 0x7F000001)  # loopback's MTU is far larger
    assert check_transport("GEV", features, features, 8).passed
    monkeypatch.setattr("camera.genicam.transport.get_route_mtu", lambda address: 1500)
    check = check_transport("GEV", features, features, 8)
    assert (check.passed, "GevSCPSPacketSize = 1500" in check.message) == (False, True)


@pytest.mark.parametrize(("limit_mb", "passed"), [(16, False), (1000, True), (0, True)])
def test_buffer_size_is_checked_against_usb_memory_limit(monkeypatch, tmp_path, limit_mb, passed):
    features = Features((camera := load_camera("PGR_BFS_U3_51S5M")).nodes)
    camera.set_register("PayloadSize", 2048 * 2048)
    (tmp_path / "limit").write_text(f"{limit_mb}\n")
    monkeypatch.setattr("camera.genicam.transport.USBFS_MEMORY_FILE", tmp_path / "limit")
    check = check_transport("U3V", features, features, 8)
    assert (check.passed, "buffers take 32" in check.message) == (passed, True)
