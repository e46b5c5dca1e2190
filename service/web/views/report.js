// The printable chain report.

import {
  MAX_PAGE_SIZE,
  fetchItems,
  fetchJson,
  renderCsvButton,
  scalePollInterval,
} from "../api.js";
import { renderTrendChart } from "../charts.js";
import { h, patchChildren, renderMetrics, renderPanel, renderTable } from "../dom.js";
import {
  formatCount,
  formatDistance,
  formatLength,
  formatPercent,
  formatSentence,
  formatUrgency,
  toSentenceCase,
} from "../format.js";
import { renderPrintButton } from "../forms.js";
import {
  getCoverageMetric,
  getSectionMetric,
  getTimeLeftMetric,
  getUsageMetric,
  getWearMetric,
  listOtherMessages,
  renderGauge,
} from "../status.js";
import { renderHeading } from "./heading.js";
import { renderCaveats } from "./work-sheet.js";

const MAX_ROWS = 200;

// `survey` is undefined until it has loaded.
function renderCondition(line, survey) {
  const { asset, name, kind, pitch_mm, units } = line.chain;
  const { links } = line.identity;
  return [
    h(
      "p.muted",
      asset && `Asset ${asset}. `,
      `${name ?? toSentenceCase(kind)} chain, pitch ${formatLength(pitch_mm, units)}, `,
      `${links ? formatCount(links, "link") : "an unknown number of links"}.`,
    ),
    renderMetrics(
      getWearMetric(line),
      getSectionMetric(line, survey?.worst_section?.first),
      getTimeLeftMetric(line),
      getUsageMetric(line),
      getCoverageMetric(line),
    ),
    renderGauge(line),
    listOtherMessages(line).map((message) => h("p", formatSentence(message))),
  ];
}

function renderReplacementsPanel(line, { survey, replacements, workSheet }) {
  const { units } = line.chain;
  const columns = ["Link", "From link 0", "Length", "Joint wear", "When", "Why"];
  const rows = replacements.map((replacement) => [
    replacement.link,
    formatDistance(replacement.distance_mm, units),
    formatLength(replacement.pitch_mm, units),
    formatPercent(replacement.pair_pct),
    formatUrgency(replacement.when),
    toSentenceCase(replacement.reason),
  ]);
  const hasUnlistedWork = workSheet.whole_chain || workSheet.unplaced.length > 0;
  const emptyText = survey.coverage
    ? "None among the links measured."
    : "No link has been measured.";
  return renderPanel(
    "Links to replace",
    renderCaveats(line, workSheet),
    renderTable(columns, rows.slice(0, MAX_ROWS), !hasUnlistedWork && emptyText),
    rows.length > MAX_ROWS && h("p", `And ${rows.length - MAX_ROWS} more: see the CSV.`),
  );
}

function renderDamagePanel({ chain }, { damage }) {
  const rows = damage
    .slice(0, MAX_ROWS)
    .map(({ link, distance_mm, kind, looks: lapCount }) => [
      link,
      formatDistance(distance_mm, chain.units),
      kind,
      lapCount,
    ]);
  const table = renderTable(["Link", "From link 0", "Looks", "Laps seen"], rows);
  return table && renderPanel("Surface findings", table);
}

export function renderReportPage(view) {
  const condition = h("div");
  const findings = h("div.stack");
  let data = null;
  function updateReport() {
    const { line } = view;
    patchChildren(condition, renderCondition(line, data?.survey));
    if (data)
      patchChildren(findings, renderReplacementsPanel(line, data), renderDamagePanel(line, data));
  }
  view.pollEvery(500, updateReport);
  view.pollWithEvents(scalePollInterval(5000, view.line), async () => {
    const [survey, replacements, damage, workSheet] = await Promise.all([
      fetchJson(`${view.path}/survey`),
      fetchItems(`${view.path}/replacements`),
      fetchItems(`${view.path}/damage`),
      fetchJson(`${view.path}/work-sheet`),
    ]);
    data = { survey, replacements, damage, workSheet };
    updateReport();
  });
  const renderDownload = (text, subpath, name, limit) =>
    renderCsvButton(`${text} (CSV)`, view.path + subpath, `${view.lineId}-${name}.csv`, limit);
  return [
    renderHeading(view, "chain report", { withAdvice: true }),
    h(
      "div.row.screen-only",
      renderPrintButton("primary"),
      renderDownload("Links to replace", "/replacements", "replace"),
      renderDownload("All links", "/links", "links"),
      renderDownload("Condition by lap", "/laps", "laps", MAX_PAGE_SIZE),
    ),
    renderPanel("Condition", condition),
    renderPanel("Trend and forecast", renderTrendChart(view)),
    findings,
  ];
}
