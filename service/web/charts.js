// Charts, drawn with uPlot.

import { fetchItems } from "./api.js";
import { h, setChildren } from "./dom.js";
import {
  SECONDS_PER_DAY,
  formatDateTime,
  formatLength,
  formatNumber,
  formatTravel,
  getLengthUnit,
} from "./format.js";

const HEIGHT_PX = 250;
const DEFAULT_WIDTH_PX = 600;
const TIME_TICK_SPACE_PX = 75;
// The format of the time axis for ticks that are at least so many seconds apart.
const TIME_TICK_FORMATS = [
  [28 * SECONDS_PER_DAY, { month: "short", year: "numeric" }],
  [SECONDS_PER_DAY, { month: "short", day: "numeric" }],
  [3 * 3600, { weekday: "short", hour: "2-digit", minute: "2-digit", hourCycle: "h23" }],
  [60, { timeStyle: "short", hourCycle: "h23" }],
  [0, { timeStyle: "medium", hourCycle: "h23" }],
];
const MAX_MARKERS = 300;
const MARKER_LETTERS = {
  lubricated: "L",
  note: "N",
  caliper: "C",
  replaced: "R",
  removed: "R",
  baseline: "B",
};
const MARKER_LEGEND = "L lubricated, N note, C caliper, R repair, B baseline";

const chartStates = new WeakMap(); // container -> { dataKey, plot, resizeObserver }

const getColor = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--color-${name}`);
const toUnixSeconds = (time) => new Date(time) / 1000;

const formatTime = (_plot, seconds) => (seconds == null ? "–" : formatDateTime(1000 * seconds));

function formatTimeTicks(_plot, ticksS, _axisIndex, _spacePx, stepS) {
  const [, format] = TIME_TICK_FORMATS.find(([minStepS]) => stepS >= minStepS);
  return ticksS.map((seconds) => new Date(1000 * seconds).toLocaleString(undefined, format));
}

// Draws the forecast, the limits and the markers over the series. See drawChart for the options.
function drawAnnotations(plot, { points, limits, forecast, markers = [] }) {
  const { ctx, bbox } = plot;
  const toCanvas = (x, y) => [plot.valToPos(x, "x", true), plot.valToPos(y, "y", true)];
  const tracePath = (...vertices) => {
    ctx.beginPath();
    vertices.forEach((vertex) => ctx.lineTo(...vertex));
  };
  const drawLine = (color, from, to) => {
    ctx.strokeStyle = getColor(color);
    tracePath(from, to);
    ctx.stroke();
  };
  ctx.save();
  ctx.font = `${12 * devicePixelRatio}px system-ui`;
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  ctx.lineWidth = 1.5 * devicePixelRatio;
  ctx.setLineDash([6, 5]);
  if (forecast?.expected) {
    const lastPoint = toCanvas(points.at(-1).x, points.at(-1).y);
    const toLimitPoint = (time) => toCanvas(toUnixSeconds(time), forecast.limit_pct);
    ctx.fillStyle = getColor("forecast-band");
    tracePath(lastPoint, toLimitPoint(forecast.earliest), toLimitPoint(forecast.latest));
    ctx.fill();
    drawLine("muted", lastPoint, toLimitPoint(forecast.expected));
  }
  ctx.fillStyle = getColor("text");
  for (const { y, text, color, isRight } of limits) {
    const [, top] = toCanvas(0, y);
    drawLine(color, [bbox.left, top], [bbox.left + bbox.width, top]);
    ctx.fillText(
      text,
      bbox.left + (isRight ? bbox.width - ctx.measureText(text).width : 6),
      top - 2,
    );
  }
  ctx.setLineDash([2, 4]);
  const bottom = bbox.top + bbox.height;
  for (const { x, letter } of markers.filter((marker) => marker.x >= points[0].x)) {
    const [left] = toCanvas(x, 0);
    drawLine("muted", [left, bbox.top], [left, bottom]);
    ctx.fillText(letter, left + 3, bottom - 2);
  }
  ctx.restore();
}

function createPlot(container, size, options) {
  const { label, points, limits, forecast, markers = [], notes = {}, xLabel, digits = 2 } = options;
  const xs = points.map(({ x }) => x);
  const ys = points.map(({ y }) => y);
  const upperBounds = points.map(({ y, u }) => y + u);
  const lowerBounds = points.map(({ y, u }) => y - u);
  const allYs = [...upperBounds, ...lowerBounds, ...limits.map(({ y }) => y)];
  const yMin = allYs.reduce((a, b) => Math.min(a, b));
  const yMax = allYs.reduce((a, b) => Math.max(a, b));
  const forecastEnd = forecast?.expected ? toUnixSeconds(forecast.latest) : 0;
  const minSpan = xLabel ? 1 : 60;
  const xMax = Math.max(forecastEnd, xs.at(-1), xs[0] + minSpan, ...markers.map(({ x }) => x));
  const formatValue = (_plot, y) => formatNumber(y, digits);
  const legendOnly = { stroke: "transparent", points: { show: false }, value: formatValue };
  const noteSeries = Object.entries(notes).map(([name, texts]) => ({
    ...legendOnly,
    label: name,
    auto: false,
    value: (_plot, _y, _seriesIndex, pointIndex) => texts[pointIndex] ?? "–",
  }));
  const plotOptions = {
    ...size,
    cursor: { drag: { x: false } },
    scales: {
      x: { time: !xLabel, range: [xs[0], xMax + 0.02 * (xMax - xs[0])] },
      y: { range: [yMin - 0.05 * (yMax - yMin), yMax + 0.12 * (yMax - yMin)] },
    },
    axes: [
      xLabel ? { label: xLabel } : { space: TIME_TICK_SPACE_PX, size: 30, values: formatTimeTicks },
      { label, size: 60 },
    ],
    series: [
      xLabel ? { label: xLabel } : { label: "Time", value: formatTime },
      { label, stroke: getColor("text"), width: 2, value: formatValue },
      { ...legendOnly, label: "at most" },
      { ...legendOnly, label: "at least" },
      ...noteSeries,
    ],
    bands: [{ series: [2, 3], fill: getColor("uncertainty-band") }],
    hooks: { draw: [(plot) => drawAnnotations(plot, options)] },
  };
  const data = [xs, ys, upperBounds, lowerBounds, ...noteSeries.map(() => ys)];
  const plot = new uPlot(plotOptions, data, container);
  const limitsText = limits.map(({ text }) => text).join(", ");
  const end = xLabel ? "the end" : formatDateTime(1000 * xs.at(-1));
  const ariaLabel = `${label}: ${formatNumber(ys.at(-1), digits)} at ${end}; ${limitsText}`;
  Object.assign(container.querySelector("canvas"), { role: "img", ariaLabel });
  return plot;
}

// Replaces the chart in `container` if its data has changed. The options are:
//   label, xLabel  the axis labels; without xLabel, x is Unix time in seconds
//   points         [{ x, y, u }], sorted by x; u is the half-width of the uncertainty band
//   limits         [{ y, text, color, isRight }], horizontal lines; color names a --color-* CSS
//                  variable, and isRight puts the text at the right end
//   forecast       optional: a line's `forecast`
//   markers        optional: [{ x, letter }], vertical lines
//   notes          optional: { legend label: one text per point }
//   digits         optional: the number of decimals of y
export function drawChart(container, options) {
  const { label, points, limits, forecast, markers } = options;
  const forecastHour = forecast?.expected?.slice(0, "YYYY-MM-DDTHH".length);
  const dataKey = JSON.stringify([label, points, limits, forecastHour, markers]);
  const previous = chartStates.get(container) ?? {};
  if (dataKey === previous.dataKey) return;
  const { left = -1, top } = previous.plot?.cursor ?? {};
  previous.plot?.destroy();
  previous.resizeObserver?.disconnect();
  const state = { dataKey };
  chartStates.set(container, state);
  // The page must not shrink, and so scroll, while the chart is replaced.
  container.style.minHeight = points.length ? `${HEIGHT_PX}px` : "";
  setChildren(container, !points.length && h("p.muted", "No lap has been stored yet."));
  if (!points.length) return;
  const getSize = () => ({ width: container.clientWidth || DEFAULT_WIDTH_PX, height: HEIGHT_PX });
  const resizePlot = () => container.isConnected && state.plot.setSize(getSize());
  state.plot = createPlot(container, getSize(), options);
  // The legend keeps showing the point under the pointer. uPlot lays itself out in a microtask.
  if (left >= 0) queueMicrotask(() => state.plot.setCursor({ left, top }));
  state.resizeObserver = new ResizeObserver(resizePlot);
  state.resizeObserver.observe(container);
}

// Returns the chart of a line's wear with its forecast and maintenance. Polling keeps it current.
export function renderTrendChart(view) {
  const container = h("div");
  const legend = h("small", { hidden: true }, MARKER_LEGEND);
  let options = null;
  const redrawChart = () =>
    options && drawChart(container, { ...options, forecast: view.line.forecast });
  async function refreshChart() {
    const [laps, [newestLap], workEntries] = await Promise.all([
      fetchItems(`${view.path}/trend`),
      fetchItems(`${view.path}/laps`, { limit: 1 }),
      fetchItems(`${view.path}/maintenance`, { limit: MAX_MARKERS }),
    ]);
    // The trend ends with the mean of a period, which hides a recent jump or repair.
    const isLater = (lap) => toUnixSeconds(newestLap.time) > toUnixSeconds(lap.time);
    if (laps.at(-1)?.laps > 1 && newestLap && isLater(laps.at(-1))) laps.push(newestLap);
    const { warning_pct, alarm_pct } = view.line.limits;
    const toPoint = (lap) => ({ x: toUnixSeconds(lap.time), y: lap.elongation_pct, u: lap.u_pct });
    const limits = [
      { y: warning_pct, text: `warning ${warning_pct} %`, color: "warning" },
      { y: alarm_pct, text: `alarm ${alarm_pct} %`, color: "alarm" },
    ];
    const markers = workEntries
      .map(({ time, action }) => ({ x: toUnixSeconds(time), letter: MARKER_LETTERS[action] }))
      .filter(({ letter }) => letter);
    const notes = {
      Run: laps.map((lap) => formatNumber(lap.run_h, 0, "h")),
      Travel: laps.map((lap) => formatTravel(lap.distance_m, view.line.chain.units)),
    };
    const points = laps.map(toPoint);
    options = { label: "Wear %", points, limits, markers, notes };
    redrawChart();
    legend.hidden = !markers.length;
  }
  view.pollWithEvents(30_000, refreshChart, 2000);
  view.pollEvery(1000, redrawChart);
  return h("div", container, legend);
}

// `readings` are sorted newest first. `latestMm` is a level line, since its time is not known.
export function drawLinkChart(container, readings, latestMm, chain) {
  const { unit, unitMm } = getLengthUnit(chain.units);
  const points = readings.toReversed().map(({ time, pitch_mm, u_mm }) => ({
    x: toUnixSeconds(time),
    y: pitch_mm / unitMm,
    u: u_mm / unitMm,
  }));
  const toLevel = ([name, mm]) => {
    const text = `${name} ${formatLength(mm, chain.units)}`;
    return { y: mm / unitMm, text, color: "muted", isRight: name === "new" };
  };
  const limits = Object.entries({ new: chain.pitch_mm, latest: latestMm })
    .filter(([, mm]) => mm != null)
    .map(toLevel);
  const digits = chain.units === "inch" ? 3 : 2;
  drawChart(container, { label: `Length ${unit}`, points, limits, digits });
}

export function drawTwinChart(container, { sections_pct, limit_pct }) {
  const points = sections_pct.map((y, x) => ({ x, y, u: 0 })).filter(({ y }) => y != null);
  const limits = [limit_pct, -limit_pct].map((y) => ({ y, text: `limit ${y}`, color: "warning" }));
  const xLabel = "Section from link";
  container.hidden = !points.length;
  drawChart(container, { label: "Difference, points", xLabel, points, limits });
}
