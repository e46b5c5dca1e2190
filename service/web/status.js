// Presents a line's state: badges, the next action, metrics and the wear gauge. `line` is an item
// of GET /lines. The server decides every figure and level, and the PLC reads the same signals.

import { getLineHref, getLinkHref } from "./api.js";
import { h } from "./dom.js";
import {
  formatCount,
  formatDate,
  formatDuration,
  formatNumber,
  formatPercent,
  formatSentence,
  formatTravel,
  toCssPercent,
} from "./format.js";

const UNKNOWN_SIGNAL = -32768;
const WHOLE_BP = 10_000;
const GAUGE_RANGE = 1.25; // as a multiple of limits.alarm_pct
export const SYMBOLS = { ok: "", warning: "▲", alarm: "■", fault: "✕", unknown: "?" };
const STATE_LABELS = {
  ok: "OK",
  warning: "Warning",
  alarm: "Alarm",
  fault: "Fault",
  unknown: "No figure yet",
};

// The page on which each action is done, and the text of the link to it.
const ACTION_PAGES = {
  replace_chain: ["/work", "Open the work sheet"],
  replace_links: ["/work", "Open the work sheet"],
  inspect_chain: ["/alarms", "Open the alarms"],
  fix_fault: ["/setup", "Open the set-up page"],
  acknowledge: ["/alarms", "Open the alarms"],
  set_up: ["/setup", "Open the set-up page"],
  check_scale: ["/setup", "Open the set-up page"],
};

const toPct = (bp) => (bp == null || bp === UNKNOWN_SIGNAL ? null : bp / 100);

// A station with an earlier release sends neither a label nor advice.
export const formatState = (line) => line.state_label ?? STATE_LABELS[line.state];

export const renderBadge = (state, text = STATE_LABELS[state]) =>
  h(`span.badge.${state}`, `${SYMBOLS[state]} ${text}`.trim());

export const renderSimulatedBadge = () => h("span.badge.simulated", "SIMULATED");

export const renderLineBadges = (line) => [
  renderBadge(line.state, formatState(line)),
  line.state === "alarm" && line.sight && renderBadge("unknown", "Not seen"),
  line.test && renderBadge("warning", "TEST MODE"),
  line.signals.idle === 1 &&
    h("span.badge.ok", { title: "The PLC says that the line stands" }, "Idle"),
  line.simulated && renderSimulatedBadge(),
];

// Explains the state "unknown", for which there is no alarm message.
export function renderStateReason({ state, reason, signals }) {
  if (state !== "unknown" || !reason) return null;
  return h("p", `? ${formatSentence(reason)}`, signals.permit === 1 && " The line may run on.");
}

// With `withLinks`, it leads to the link and to the page on which the action is done.
export function renderAdvice({ id, advice }, { withLinks = false } = {}) {
  if (!advice) return null;
  const { action, level, text, reason, link } = advice;
  const [subpath, pageText] = ACTION_PAGES[action] ?? [];
  const href = subpath && getLineHref(id, subpath);
  const anchors = [
    href && href !== location.hash && h("a.button", { href }, pageText),
    link != null && h("a.button", { href: getLinkHref(id, link) }, `Show link ${link}`),
  ].filter(Boolean);
  return h(
    `div.advice.level-${level}`,
    h(
      "div",
      h("strong", `${SYMBOLS[level]} ${text}`.trim()),
      reason && h("p", formatSentence(reason)),
    ),
    withLinks && anchors.length > 0 && h("div.row.screen-only", anchors),
  );
}

// Returns the line's messages that its advice does not give already.
export const listOtherMessages = ({ messages, advice }) =>
  messages.filter((message) => !advice?.reason?.startsWith(message));

// The functions below return [label, value, note] for renderMetrics.
export function getWearMetric({ sight, signals: { held_bp, held_age_s, u_bp } }) {
  const value = formatPercent(toPct(held_bp));
  if (toPct(held_bp) == null) return ["Chain wear", value, "not known now"];
  if (!sight) return ["Chain wear", value, `± ${formatPercent(toPct(u_bp))}`];
  const age = held_age_s < 0 ? "a while" : formatDuration(held_age_s);
  return ["Chain wear (old)", value, `not current: last seen ${age} ago`];
}

// `first` is the section's first link, if the caller knows it.
export function getSectionMetric({ signals, limits }, first) {
  const pct = toPct(signals.section_bp);
  const start = first != null && pct != null ? ` from link ${first}` : "";
  const note = `over ${formatCount(limits.section_pitches, "pitch", "pitches")}${start}`;
  return ["Worst section", formatPercent(pct), note];
}

export function getTimeLeftMetric({ signals: { days_left }, forecast }) {
  const label = "Time left, whole chain";
  const range = forecast?.expected && [forecast.earliest, forecast.latest].map(formatDate);
  const note = range ? `90 % sure: ${range.join(" to ")}` : forecast?.reason;
  return [label, days_left >= 0 ? formatCount(days_left, "day") : "–", note];
}

export function getCoverageMetric({ signals: { coverage_bp } }) {
  return [
    "Links measured",
    formatNumber(coverage_bp >= 0 ? Math.floor(coverage_bp / 100) : null, 0, "%"),
  ];
}

export const getUsageMetric = (line) => [
  "Run",
  formatNumber(line.run_h, 0, "h"),
  formatTravel(line.distance_m, line.chain.units),
];

// Says so if the figures are those of only a part of the chain.
export function renderCoverage(line) {
  const { coverage_bp } = line.signals;
  if (!(coverage_bp >= 0 && coverage_bp < WHOLE_BP)) return null;
  return h("p.muted", `${getCoverageMetric(line)[1]} of the links have been measured.`);
}

export function renderGauge({ elongation_pct, wear_state, limits: { warning_pct, alarm_pct } }) {
  const toOffset = (pct) => toCssPercent(pct / (GAUGE_RANGE * alarm_pct));
  const renderTick = (pct, symbol) =>
    h("div.tick", { style: { left: toOffset(pct) } }, h("span", `${symbol} ${pct} %`));
  const ticks = [renderTick(warning_pct, SYMBOLS.warning), renderTick(alarm_pct, SYMBOLS.alarm)];
  if (elongation_pct == null) return h("div.gauge.unknown", ticks);
  const bar = h(`div.bar.${wear_state}`, { style: { width: toOffset(elongation_pct) } });
  return h("div.gauge", bar, ticks);
}
