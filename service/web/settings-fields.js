// The labels and units of a line's settings, for the settings page and the acceptance report.

import { getLengthUnit } from "./format.js";

const MM_S_PER_FT_MIN = 304.8 / 60;
const CONVERTED_DECIMALS = 4;
const OPTION_TEXTS = { "": "not known", true: "yes", false: "no" };

// The editable settings by group. One with `options` is a select, and any other is a number. The
// key's suffix gives the unit of a length or a speed.
export const FIELD_GROUPS = {
  Limits: {
    "limits.warning_pct": { label: "Wear warning", unit: "%" },
    "limits.alarm_pct": { label: "Wear alarm", unit: "%" },
    "limits.deadband_pct": { label: "Deadband", unit: "%" },
    "limits.hold_s": { label: "Hold", unit: "s" },
    "limits.section_pitches": { label: "Section", unit: "pitches" },
    "limits.joint_pct": { label: "One joint", unit: "%" },
    "limits.sudden_pct": { label: "Sudden growth", unit: "%" },
    "limits.outer_link_pct": { label: "Outer link", unit: "%" },
    "limits.kink_pct": { label: "Kink", unit: "%" },
    "limits.blind_s": { label: "Blind for", unit: "s" },
    "limits.blind_pitches": { label: "Unseen travel", unit: "pitches" },
  },
  "Drive (lowers the wear limits if it tolerates less wear)": {
    "drive.sprocket_teeth": { label: "Teeth of the largest sprocket" },
    "drive.twin_strands": { label: "Strands run in step", options: ["", true, false] },
    "drive.fixed_centers": { label: "Fixed centres", options: ["", true, false] },
  },
  Chain: {
    "chain.kind": { label: "Kind", options: ["roller", "offset"] },
    "chain.pitch_mm": { label: "Pitch" },
    "chain.pin_diameter_mm": { label: "Pin diameter" },
    "chain.outer_link_mm": { label: "Outer link, pin to pin" },
    "chain.links": { label: "Links" },
    "chain.max_speed_mm_s": { label: "Top speed" },
    "chain.sway_mm": { label: "Sway" },
    "chain.travel": { label: "Travel", options: ["loop", "shuttle"] },
    "chain.units": { label: "Units shown", options: ["metric", "inch"] },
  },
  "Camera (a change takes the permit away for some seconds)": {
    "camera.exposure_us": { label: "Exposure", unit: "µs" },
    "camera.gain_db": { label: "Gain", unit: "dB", isSigned: true },
    "camera.fps": { label: "Frames a second" },
  },
  Other: {
    "mark.distance_mm": { label: "To the sprayer" },
    "mark.margin_mm": { label: "Sprayer margin" },
    "bay.distance_mm": { label: "To the repair bay" },
    "twin.limit_pct": { label: "Against the twin", unit: "points" },
    "recorder.disk_mb": { label: "Recordings", unit: "MB" },
  },
};
const FIELDS = Object.assign({}, ...Object.values(FIELD_GROUPS));
export const EDITABLE_KEYS = Object.keys(FIELDS);
const OTHER_LABELS = { "chain.asset": "Asset number", "chain.run_px": "Run at pixel" };

// Returns the displayed `unit`, and its `size` in the setting's own unit.
function getUnit(key, units) {
  if (key.endsWith("_mm_s"))
    return units === "inch" ? { unit: "ft/min", size: MM_S_PER_FT_MIN } : { unit: "mm/s", size: 1 };
  if (!key.endsWith("_mm")) return { unit: FIELDS[key]?.unit, size: 1 };
  const { unit, unitMm } = getLengthUnit(units);
  return { unit, size: unitMm };
}

function getName(key) {
  const words = key.slice(key.indexOf(".") + 1).replaceAll("_", " ");
  return FIELDS[key]?.label ?? OTHER_LABELS[key] ?? words[0].toUpperCase() + words.slice(1);
}

// Rewords a text from the server, which is metric and names a setting by its key.
export function localizeText(text, units) {
  const { unit } = getLengthUnit(units);
  const convertLength = (_, mm) => `${toDisplayValue("length_mm", Number(mm), units)} ${unit}`;
  const converted = units === "inch" ? text.replace(/(\d+(?:\.\d+)?) mm\b/g, convertLength) : text;
  const replaceKey = (key) => (key in FIELDS ? `the setting “${getName(key)}”` : key);
  return converted.replace(/\b[a-z]+\.[a-z_]+\b/g, replaceKey);
}

export function getSettingLabel(key, units) {
  const { unit } = getUnit(key, units);
  return unit ? `${getName(key)} (${unit})` : getName(key);
}

export const getOptionText = (value) => OPTION_TEXTS[value] ?? value;

export function toDisplayValue(key, value, units) {
  const { size } = getUnit(key, units);
  const isConverted = typeof value === "number" && size !== 1;
  return isConverted ? Number((value / size).toFixed(CONVERTED_DECIMALS)) : value;
}

export function toSettingValue(key, value, units) {
  const { size } = getUnit(key, units);
  return typeof value === "number" && size !== 1 ? Number((value * size).toPrecision(12)) : value;
}

function formatValue(key, value, units) {
  if (value == null) return "not set";
  if (typeof value === "object") return JSON.stringify(value);
  const { unit } = getUnit(key, units);
  const text = getOptionText(toDisplayValue(key, value, units));
  return unit ? `${text}\u00a0${unit}` : text;
}

export const formatSetting = (key, value, units) =>
  `${getName(key)} ${formatValue(key, value, units)}`;

export const formatChange = ({ setting, old, new: value }, units) =>
  `${getName(setting)}: ${formatValue(setting, old, units)} → ${formatValue(setting, value, units)}`;
