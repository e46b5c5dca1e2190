// A line's main page: the live image, the current metrics, the chain map and the trend.

import { fetchJson, getLineHref, getLinkHref, scalePollInterval } from "../api.js";
import { renderCamera } from "../camera.js";
import { renderChainMap } from "../chain-map.js";
import { drawTwinChart, renderTrendChart } from "../charts.js";
import { h, patchChildren, renderAnchor, renderMetrics, renderPanel } from "../dom.js";
import { formatCount, formatNumber, formatSentence, formatSpeed } from "../format.js";
import { renderButton } from "../forms.js";
import {
  getSectionMetric,
  getTimeLeftMetric,
  getUsageMetric,
  getWearMetric,
  renderCoverage,
  renderGauge,
} from "../status.js";
import { renderHeading } from "./heading.js";
import { recordWork } from "./work.js";

// Offers to record a splice that the tracker has detected and the work log does not have.
function renderSpliceProposal(view, { first, removed, added }) {
  const change = `${formatCount(removed, "link")} taken out and ${added} put in`;
  const text = `At link ${first}, the chain seems to have had ${change}.`;
  const work = added
    ? { kind: "replaced", first, links: removed, new_links: added }
    : { kind: "removed", first, links: removed };
  const recordButton = renderButton("Record this repair", () => recordWork(view, work, text));
  return h("p.row", text, recordButton);
}

function renderSummary(view) {
  const { line } = view;
  const { links, reason, splices } = line.identity;
  const { worst_link } = line.signals;
  const worstLink =
    worst_link < 0 ? "–" : renderAnchor(getLinkHref(line.id, worst_link), worst_link);
  return [
    renderMetrics(
      getWearMetric(line),
      getSectionMetric(line),
      getTimeLeftMetric(line),
      ["Speed", formatSpeed(line.speed_mm_s, line.chain.units), line.motion],
      ["Longest link", worstLink, links && `of ${links}`],
      getUsageMetric(line),
    ),
    renderGauge(line),
    renderCoverage(line),
    reason && h("p.muted", `? Links are not identified now: ${formatSentence(reason)}`),
    splices.map((splice) => renderSpliceProposal(view, splice)),
  ];
}

function formatTwinDifference({ chain_pct, sections_pct }) {
  if (chain_pct == null) return ": not known until both have run a lap.";
  const text = `, this strand's wear is ${formatNumber(chain_pct, 2, "points")}.`;
  if (sections_pct.length) return text;
  return `${text} Their counts of links differ, so only the whole strands are compared.`;
}

function renderTwinPanel(view) {
  const summary = h("div");
  const chart = h("div");
  const panel = renderPanel("Against its twin strand", summary, chart);
  panel.hidden = true;
  view.pollWithEvents(scalePollInterval(10_000, view.line), async () => {
    const twin = await fetchJson(`${view.path}/twin`);
    panel.hidden = !twin;
    if (!twin) return;
    const twinAnchor = renderAnchor(getLineHref(twin.line), twin.line);
    patchChildren(summary, h("p", "Less ", twinAnchor, formatTwinDifference(twin)));
    drawTwinChart(chart, twin);
  });
  return panel;
}

function renderCameraPanel(view) {
  const checkbox = h("input", { type: "checkbox" });
  const getQuery = () => ({ patches: checkbox.checked, close: !checkbox.checked });
  const camera = renderCamera(view, { getQuery });
  camera.classList.add("cropped");
  const label = h("label.row", checkbox, "Show the whole frame, with its patches");
  return renderPanel("", camera, label);
}

export function renderLinePage(view) {
  const summary = h("div");
  view.pollEvery(500, () => patchChildren(summary, renderSummary(view)));
  const columns = [
    h("div.stack", renderPanel("", summary), renderPanel("Chain", renderChainMap(view))),
    h(
      "div.stack",
      renderPanel("Trend and forecast", renderTrendChart(view)),
      renderTwinPanel(view),
    ),
  ];
  const heading = renderHeading(view, null, { withAdvice: true });
  return [heading, renderCameraPanel(view), h("div.columns.equal", columns)];
}
