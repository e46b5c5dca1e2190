// An acceptance run's report, to print and sign.

import { h, renderPanel, renderTable } from "../dom.js";
import {
  formatDateTime,
  formatFraction,
  formatLength,
  formatNumber,
  formatPercent,
  formatSentence,
} from "../format.js";
import { renderEffects } from "../forms.js";
import { formatChange, formatSetting, localizeText } from "../settings-fields.js";
import { renderBadge, renderSimulatedBadge } from "../status.js";

const formatPoints = (value) => formatNumber(value, 2, "points");
const formatCapability = (value) => formatNumber(value, 2);
const formatCoverage = (value) => formatFraction(value, 1);
// A check has either a measured value and a limit, or a question that a witness answers.
export const CHECKS = {
  cg: { title: "Repeatability, Cg", formatValue: formatCapability, relation: "at least" },
  bias: { title: "Bias against the caliper", formatValue: formatPoints, relation: "within ±" },
  cgk: { title: "With the bias, Cgk", formatValue: formatCapability, relation: "at least" },
  coverage: { title: "Links measured on a lap", formatValue: formatCoverage, relation: "at least" },
  blind: { title: "Blind test", question: "Did the PLC stop the line?" },
  bits: { title: "Forced bits", question: "Did the PLC show each bit?" },
};
const STATE_BADGES = {
  open: ["unknown", "Not finished"],
  passed: ["ok", "✓ Passed"],
  outdated: ["warning", "Outdated"],
  failed: ["alarm", "Failed"],
  void: ["alarm", "Void"],
  abandoned: ["unknown", "Abandoned"],
};
const SETTING_TABLES = { chain: "Chain", drive: "Drive", limits: "Limits", camera: "Camera" };
// They do not affect the result, or they are paths on the server.
const OMITTED_SETTINGS = ["chain.units", "camera.producer"];

export const renderStateBadge = ({ state }) => renderBadge(...STATE_BADGES[state]);

function renderResultBadge(passed, isFinished) {
  if (passed == null)
    return isFinished ? renderBadge("alarm", "Not done") : renderBadge("unknown", "Open");
  return passed ? renderBadge("ok", "✓ Passed") : renderBadge("alarm", "Failed");
}

export const formatAnswer = ({ passed, witness, corrected }) =>
  `${passed ? "Yes" : "No"}, says ${witness}${corrected ? " (corrected)" : ""}.`;

export const formatEvent = ({ time, detail }) => `${formatDateTime(time)}: ${detail}.`;

// The detail of a witnessed test is each event that has an answer, in local time like all others.
function renderDetail({ name, detail, events }, units) {
  if (!events.length) return formatSentence(localizeText(detail, units));
  const renderEvent = (event) =>
    h("p", `${formatEvent(event)} ${CHECKS[name].question} ${formatAnswer(event)}`);
  const answered = events.filter(({ passed }) => passed != null).reverse();
  return answered.length ? answered.map(renderEvent) : "No witness has answered.";
}

function renderCheckTable({ checks, ended }, units) {
  const rows = checks.map((check) => {
    const { title, formatValue, relation } = CHECKS[check.name];
    const limitText = formatValue && `${relation} ${formatValue(check.limit)}`;
    const result = renderResultBadge(check.passed, ended);
    return [title, formatValue?.(check.value), limitText, result, renderDetail(check, units)];
  });
  return renderTable(["Check", "Found", "Limit", "Result", "Detail"], rows);
}

function renderReadingTable({ readings, ended }, units, renderActions) {
  const renderResult = ({ passed, withdrawn }) =>
    passed != null ? renderResultBadge(passed) : withdrawn ? "Withdrawn" : "Not compared";
  const rows = readings.toReversed().map((reading) => {
    const cells = [
      formatDateTime(reading.time),
      reading.actor,
      reading.first ?? "–",
      reading.pitches,
      formatLength(reading.mm, units),
      formatPercent(reading.caliper_pct),
      formatPercent(reading.camera_pct),
      renderResult(reading),
      ...(ended ? [] : [!reading.withdrawn && h("div.row", renderActions(reading))]),
    ];
    return { key: reading.entry, cells };
  });
  const columns = ["Time", "Who", "First link", "Pitches", "Length", "Caliper", "Camera", "Result"];
  if (!ended) columns.push("Change");
  return renderTable(columns, rows, ended ? "There are none." : "There are none yet.");
}

// `settings` has keys such as "chain.pitch_mm".
function renderSettingsSummary(settings, units) {
  const isShown = ([key, value]) => !OMITTED_SETTINGS.includes(key) && value?.length !== 0;
  const renderTableSettings = ([table, title]) => {
    const texts = Object.entries(settings)
      .filter((entry) => entry[0].startsWith(`${table}.`) && isShown(entry))
      .map(([key, value]) => formatSetting(key, value, units));
    return texts.length > 0 && h("p", h("b", `${title}: `), texts.join(" · "));
  };
  const versions = h("p", `Calibration ${settings.calibration}, weights ${settings.weights}.`);
  return [versions, Object.entries(SETTING_TABLES).map(renderTableSettings)];
}

// Explains why the report does not accept the line as it is now, if that is not in its checks.
function renderNotice(run, units) {
  const changes = run.changes.map((change) => formatChange(change, units));
  if (run.state === "void") {
    const reasons = changes.length ? changes : [run.void];
    return [h("p", h("b", "■ This run does not count. Begin a new one.")), renderEffects(reasons)];
  }
  if (run.state === "abandoned") return h("p", "A new run began before this one was finished.");
  if (run.state !== "outdated") return null;
  const text = "▲ It passed, but does not hold for the line as it is now. Begin a new run.";
  return [h("p", h("b", text)), renderEffects([...changes, ...run.doubts])];
}

// `renderActions(reading)` returns the buttons for a caliper reading of a run that is still open.
export function renderReport({ id, chain: { units } }, run, renderActions) {
  const badges = [renderStateBadge(run), run.simulated && renderSimulatedBadge()];
  const endText = run.ended && `, and ended ${formatDateTime(run.ended)} by ${run.ended_by}`;
  const renderSignature = (role) => h("p", `${role}: name, date and signature`);
  const signatures = h("div.signatures", ["Installed by", "Accepted by"].map(renderSignature));
  return [
    h("div.title", h("h1", `Acceptance report: ${id}`), badges),
    h("p.muted", `Begun ${formatDateTime(run.started)} by ${run.started_by}`, endText, "."),
    renderNotice(run, units),
    renderPanel("Checks", renderCheckTable(run, units)),
    renderPanel("Caliper readings", renderReadingTable(run, units, renderActions)),
    renderPanel("What was tested", renderSettingsSummary(run.settings, units)),
    run.state === "passed" && renderPanel("Signatures", signatures),
  ];
}
