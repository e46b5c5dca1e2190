// Formats numbers, times and text. A missing value (null or undefined) is a dash, never a zero.
// `units` is the line's setting `chain.units`: "metric" or "inch".

export const SECONDS_PER_DAY = 86400;
const MM_PER_INCH = 25.4;
const MM_PER_FOOT = 304.8;
const METERS_PER_MILE = 1609.344;
const TIME_UNITS = [
  [SECONDS_PER_DAY, "days"],
  [3600, "hours"],
  [60, "min"],
];

// `unitSize` is the size of one `unit` in the unit of `value`.
export const formatNumber = (value, digits, unit = "", unitSize = 1) =>
  value == null ? "–" : `${(value / unitSize).toFixed(digits)}\u00a0${unit}`.trim();

// Returns "1 link" or "2 links".
export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${count} ${count === 1 ? noun : plural}`;

export const formatPercent = (pct) => formatNumber(pct, 2, "%");

export const formatFraction = (fraction, digits = 0) =>
  formatNumber(fraction == null ? null : 100 * fraction, digits, "%");

export const getLengthUnit = (units) =>
  units === "inch" ? { unit: "in", unitMm: MM_PER_INCH } : { unit: "mm", unitMm: 1 };

// Inches get one more than `digits` decimals.
export function formatLength(mm, units, digits = 2) {
  const { unit, unitMm } = getLengthUnit(units);
  return formatNumber(mm, units === "inch" ? digits + 1 : digits, unit, unitMm);
}

export const formatDistance = (mm, units) =>
  units === "inch" ? formatNumber(mm, 1, "ft", MM_PER_FOOT) : formatNumber(mm, 2, "m", 1000);

export const formatTravel = (meters, units) =>
  units === "inch"
    ? formatNumber(meters, 0, "mi", METERS_PER_MILE)
    : formatNumber(meters, 0, "km", 1000);

export const formatSpeed = (mmPerS, units) =>
  units === "inch"
    ? formatNumber(mmPerS, 0, "ft/min", MM_PER_FOOT / 60)
    : formatNumber(mmPerS, 2, "m/s", 1000);

export function formatDuration(seconds) {
  const [unitS, unit] = TIME_UNITS.find(([sizeS]) => seconds >= 2 * sizeS) ?? [1, "s"];
  return `${Math.floor(seconds / unitS)}\u00a0${unit}`;
}

export const formatDate = (time) =>
  new Date(time).toLocaleDateString(undefined, { dateStyle: "medium" });

const DATE_TIME_FORMAT = { dateStyle: "short", timeStyle: "medium", hour12: false };
export const formatDateTime = (time) => new Date(time).toLocaleString(undefined, DATE_TIME_FORMAT);

export const toSentenceCase = (text = "") => text.charAt(0).toUpperCase() + text.slice(1);

export const formatSentence = (text) => `${toSentenceCase(text)}.`;

// Formats `when` of a replacement or of a work sheet's piece.
export const formatUrgency = (when) => (when === "now" ? "■\u00a0Now" : "Plan");

// Formats a CSS percentage, clamped to the range from 0 to 100 %.
export const toCssPercent = (fraction) => `${Math.min(Math.max(fraction, 0), 1) * 100}%`;
