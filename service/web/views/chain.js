// A registered chain's page: #/chains/ID, and for its QR label #/chains/ID/upload.

import { callApi, fetchItems, fetchJson, getLineHref, postJson } from "../api.js";
import { drawChart } from "../charts.js";
import { h, patchChildren, renderAnchor, renderMetrics, renderPanel, renderTable } from "../dom.js";
import { formatCount, formatLength, formatPercent, formatSentence } from "../format.js";
import { renderButton, renderNumberInput, showFormDialog } from "../forms.js";
import {
  formatDay,
  formatSize,
  formatWear,
  getChainHref,
  renderDateInput,
  renderTextInput,
  renderVerdict,
  showChainDialog,
} from "../register.js";
import { renderSurveyList, renderUploadPanel } from "./surveys.js";

const READING_COLUMNS = ["Date", "Entry", "Wear", "Position", "Comment", "By", ""];
const MAX_LISTED_READINGS = 200;
const MAX_CHART_YEARS = 3; // of a forecast, beyond which it would squeeze the readings
const MS_PER_YEAR = 365 * 86400e3;

const renderOptionalNumber = (label, name) => renderNumberInput(label, name, { required: false });
const ENTRY_FORMS = {
  caliper: {
    title: "Add a caliper reading",
    renderFields: () => [
      h(
        "div.row",
        renderOptionalNumber("Length, centre to centre (mm)", "length_mm"),
        renderOptionalNumber("Over so many pitches", "pitches"),
        renderOptionalNumber("or elongation (%)", "elongation_pct"),
      ),
      renderTextInput("Position, if you measure several", "position"),
    ],
  },
  replaced: {
    title: "Record a repair",
    renderFields: () => [
      h(
        "div.row",
        renderOptionalNumber("First link", "first"),
        renderOptionalNumber("Links", "links"),
      ),
      renderTextInput("or the position that was replaced", "position"),
    ],
  },
  new_chain: { title: "Record a new chain", renderFields: () => [] },
};

function describeEntry({ kind, length_mm, pitches, first }) {
  if (kind === "new_chain") return "New chain";
  if (kind === "replaced")
    return first == null ? "Repair" : `${formatCount(pitches, "link")} replaced from link ${first}`;
  if (!length_mm) return "Reading";
  return `${formatLength(length_mm)} over ${formatCount(pitches, "pitch", "pitches")}`;
}

function renderSummary(chain) {
  const range =
    chain.earliest === chain.latest
      ? "or before"
      : `90 % sure: ${formatDay(chain.earliest)} to ${formatDay(chain.latest)}`;
  const nextSurvey = chain.line ? "Has a camera" : formatDay(chain.survey_due);
  const wearNote =
    chain.measured && `± ${formatPercent(chain.u_pct)} on ${formatDay(chain.measured)}`;
  const limitLabel = chain.limited_by === "joint" ? "A joint at its limit" : "Limit reached";
  return [
    renderMetrics(
      ["Chain wear", formatPercent(chain.wear_pct), wearNote],
      ["Worst section", formatPercent(chain.worst_section_pct), `limit ${chain.limit_pct} %`],
      [limitLabel, formatDay(chain.expected), chain.expected && range],
      ["Next survey", chain.is_due ? "Due" : nextSurvey],
    ),
    chain.note && h("p", formatSentence(chain.note)),
    chain.line && h("p", "Its camera: ", renderAnchor(getLineHref(chain.line), chain.line)),
  ];
}

function drawTrend(container, chain, trend) {
  const { limit_pct, earliest, expected, latest } = chain;
  const isNear = Date.parse(latest) < Date.now() + MAX_CHART_YEARS * MS_PER_YEAR;
  const isShown = isNear && chain.limited_by === "chain" && expected > chain.measured;
  container.hidden = !trend.length;
  drawChart(container, {
    label: "Wear %",
    points: trend.map((point) => ({
      x: Date.parse(point.time) / 1000,
      y: point.elongation_pct,
      u: point.u_pct,
    })),
    limits: [{ y: limit_pct, text: `limit ${limit_pct} %`, color: "alarm" }],
    forecast: isShown ? { limit_pct, earliest, expected, latest } : null,
    notes: { Source: trend.map(({ source }) => source) },
  });
}

export function renderChainPage(view) {
  const [, , id, subpage] = location.hash.split("/");
  if (!/^\d+$/.test(id))
    return renderPanel("There is no such chain", renderAnchor("#/", "Back to the plant"));
  const path = `chains/${id}`;
  const isUploadPage = subpage === "upload";
  const [heading, summary, chart, readings] = ["div.title", "div", "div", "div"].map((tag) =>
    h(tag),
  );
  let chain = null;

  async function deleteItem(title, text, itemPath) {
    const sendRequest = () => callApi("DELETE", itemPath);
    return showFormDialog(title, h("p", text), "Delete", sendRequest);
  }
  function renderReadingRow(entry) {
    const text = `${describeEntry(entry)} of ${formatDay(entry.date)}`;
    const deleteEntry = async () =>
      (await deleteItem("Delete this entry?", text, `${path}/readings/${entry.id}`)) &&
      refreshChain();
    const wear = entry.kind === "caliper" && formatWear(entry.elongation_pct, entry.u_pct);
    const cells = [
      formatDay(entry.date),
      describeEntry(entry),
      wear,
      entry.position,
      entry.comment,
    ];
    return { key: entry.id, cells: [...cells, entry.actor, renderButton("Delete", deleteEntry)] };
  }
  async function refreshChain() {
    chain = await fetchJson(path);
    const description = [chain.name, formatSize(chain)].filter(Boolean).join(" · ");
    patchChildren(
      heading,
      h("h1", chain.asset),
      renderVerdict(chain.verdict),
      h("span", description),
    );
    if (isUploadPage) return;
    const [trend, entries] = await Promise.all([
      fetchItems(`${path}/trend`),
      fetchItems(`${path}/readings`),
    ]);
    patchChildren(summary, renderSummary(chain));
    drawTrend(chart, chain, trend);
    const rows = entries.slice(0, MAX_LISTED_READINGS).map(renderReadingRow);
    patchChildren(
      readings,
      renderTable(READING_COLUMNS, rows, "None yet."),
      entries.length > rows.length &&
        h("p.muted", `The newest ${rows.length} of ${entries.length}.`),
    );
  }
  function renderEntryButton([kind, { title, renderFields }]) {
    const addEntry = (values) => postJson(`${path}/readings`, { kind, ...values });
    return renderButton(title, async () => {
      const fields = [
        renderDateInput("Date", "date"),
        renderFields(),
        renderTextInput("Comment", "comment"),
      ];
      if (await showFormDialog(title, fields, "Save", addEntry)) await refreshChain();
    });
  }
  async function deleteChain() {
    const text = "Its readings and surveys are deleted with it. This cannot be undone.";
    if (await deleteItem(`Delete ${chain.asset}?`, text, path)) location.hash = "#/";
  }

  view.pollWithEvents(30_000, refreshChain, 5000);
  const surveys = renderSurveyList(view, path, refreshChain);
  const upload = renderUploadPanel(path, () => chain, surveys.refreshSurveys);
  const entryButtons = Object.entries(ENTRY_FORMS).map(renderEntryButton);
  if (isUploadPage) {
    const pageLink = h("a.button", { href: getChainHref(id) }, "Trend and history");
    return [heading, upload, h("div.row", entryButtons[0], pageLink), surveys.element];
  }
  const actions = h(
    "div.row.screen-only",
    entryButtons,
    renderButton("Settings", async () => (await showChainDialog(chain)) && refreshChain()),
    h("a.button", { href: `#/labels/${id}` }, "QR label"),
    renderButton("Delete the chain", deleteChain),
  );
  const columns = h(
    "div.columns.equal",
    renderPanel("Wear", summary, chart),
    h("div.stack", upload, surveys.element),
  );
  return [heading, actions, columns, renderPanel("Readings and repairs", readings)];
}
