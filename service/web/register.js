// What the register's pages share. `chain` is an item of GET /chains.

import { callApi } from "./api.js";
import { h } from "./dom.js";
import {
  SECONDS_PER_DAY,
  formatDate,
  formatLength,
  formatPercent,
  toSentenceCase,
} from "./format.js";
import { renderInput, renderNumberInput, renderSelect, showFormDialog } from "./forms.js";
import { renderBadge } from "./status.js";

const VERDICT_STATES = { good: "ok", plan: "warning", replace: "alarm", "cannot tell": "unknown" };
const KIND_OPTIONS = [
  ["", "as the catalogue says"],
  ["roller", "roller"],
  ["offset", "offset (cranked)"],
];
export const MAX_TEXT_LENGTH = 200;

export const getChainHref = (id) => `#/chains/${id}`;

export const renderVerdict = (verdict) =>
  renderBadge(VERDICT_STATES[verdict], toSentenceCase(verdict));

// Formats a date without a time, such as 2026-03-01, as the same day in every time zone.
export const formatDay = (day) => (day ? formatDate(`${day}T12:00`) : "–");

// Returns the local date `days` from today, as the value of a date input.
export const getDayValue = (days = 0) =>
  new Date(Date.now() + 1000 * SECONDS_PER_DAY * days).toLocaleDateString("sv"); // ISO 8601

export const formatSize = ({ chain, pitch_mm }) => chain ?? `${formatLength(pitch_mm)} pitch`;

export const formatWear = (pct, uPct) =>
  pct == null ? "–" : `${pct.toFixed(2)}\u00a0±\u00a0${formatPercent(uPct)}`;

export const renderNote = (text) => text && h("small", toSentenceCase(text));

export const renderTextInput = (label, name, properties) =>
  renderInput(label, { name, maxLength: MAX_TEXT_LENGTH, ...properties });

export const renderDateInput = (label, name, value = getDayValue()) =>
  renderInput(label, { name, type: "date", value, required: true });

// Adds a chain, or changes `chain`. Resolves to the stored chain, or to null if the user cancels.
export async function showChainDialog(chain = {}) {
  const renderText = (label, name, properties) =>
    renderTextInput(label, name, { value: chain[name] ?? "", ...properties });
  const renderNumber = (label, name) =>
    renderNumberInput(label, name, { value: chain[name] ?? "", required: false });
  const kindField = renderSelect("Kind", "kind", KIND_OPTIONS);
  kindField.control.value = chain.kind ?? "";
  const fields = [
    renderText("Asset number", "asset", { required: true }),
    renderText("What it drives, or where it is", "name"),
    h(
      "div.row",
      renderText("Chain", "chain", { placeholder: "ANSI 80, 16B-1" }),
      renderText("or pitch (mm)", "pitch_mm", { placeholder: "100, or 4in" }),
      kindField,
      renderNumber("Links", "links"),
      renderNumber("Limit (%)", "limit_pct"),
      renderNumber("Joint limit (%)", "joint_limit_pct"),
      renderNumber("Survey every (days)", "survey_interval_days"),
    ),
  ];
  const [method, path] = chain.id ? ["PUT", `chains/${chain.id}`] : ["POST", "chains"];
  let stored = null;
  const saveChain = async (body) => (stored = await callApi(method, path, { body }));
  await showFormDialog(
    chain.id ? `Change ${chain.asset}` : "Add a chain",
    fields,
    "Save",
    saveChain,
  );
  return stored;
}
