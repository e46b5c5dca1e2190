// The shutdown plan: what to replace at this shutdown so that nothing passes its limit before the next.

import { downloadFile, fetchJson } from "../api.js";
import { h, renderAnchor, renderPanel, renderTable } from "../dom.js";
import { formatFraction, formatPercent, formatSentence, toSentenceCase } from "../format.js";
import { renderButton, renderForm, renderPrintButton } from "../forms.js";
import {
  formatDay,
  formatSize,
  formatWear,
  getChainHref,
  getDayValue,
  renderDateInput,
  renderNote,
} from "../register.js";

const COLUMNS = ["Asset", "Replace", "Wear", "Limit reached", "Probability", "Links to order"];
const DEFAULT_DAYS = { shutdown: 14, next_shutdown: 196 }; // from today
const LIKELY_PROBABILITY = 0.5;

// A forecast is never certain, although all its samples may agree.
const formatProbability = (probability) =>
  probability > 0.99 ? ">\u00a099\u00a0%" : formatFraction(probability);

const renderAsset = ({ chain_id, asset, name }) => [
  renderAnchor(getChainHref(chain_id), asset),
  renderNote(name),
];

function renderOrder(item) {
  const { links_to_order, first } = item;
  if (links_to_order === 0) return "included above";
  const note = links_to_order == null ? "count on site" : first != null && `from link ${first}`;
  return [
    links_to_order ? `${links_to_order} × ${formatSize(item)}` : formatSize(item),
    renderNote(note),
  ];
}

function renderRow(item) {
  const growth = item.growth_pct == null ? "" : `; grew by ${formatPercent(item.growth_pct)}`;
  const isUrgent = item.probability_by_shutdown >= LIKELY_PROBABILITY;
  return [
    renderAsset(item),
    [toSentenceCase(item.where), renderNote(item.note)],
    [
      formatWear(item.wear_pct, item.u_pct),
      renderNote(item.limit_pct && `limit ${item.limit_pct} %${growth}`),
    ],
    [
      item.expected > item.measured ? formatDay(item.expected) : `by ${formatDay(item.measured)}`,
      isUrgent && h("small", "■ Before this shutdown"),
    ],
    formatProbability(item.probability),
    renderOrder(item),
  ];
}

function renderPlan(plan, query) {
  const { shutdown, next_shutdown, min_probability, chain_count, items, unknown } = plan;
  const downloadXlsx = () =>
    downloadFile("shutdown-plan", `shutdown-${shutdown}.xlsx`, {
      query: { ...query, format: "xlsx" },
    });
  const scope =
    `What has a probability of ${formatFraction(min_probability)} or more of passing its limit ` +
    `before the next shutdown, on ${formatDay(next_shutdown)}. Chains in the register: ${chain_count}.`;
  const unknownRows = unknown.map((chain) => [renderAsset(chain), formatSentence(chain.reason)]);
  return h(
    "div.stack.annotated",
    h("div.row.screen-only", renderPrintButton(), renderButton("Export to xlsx", downloadXlsx)),
    renderPanel(
      `Replace on ${formatDay(shutdown)}`,
      h("p.muted", scope),
      renderTable(
        COLUMNS,
        items.map(renderRow),
        "Nothing, among the chains that have been measured.",
      ),
    ),
    unknown.length > 0 &&
      renderPanel(
        "Measure first: these cannot be judged",
        renderTable(["Asset", "Reason"], unknownRows),
      ),
  );
}

export function renderShutdownPage() {
  const renderDate = (label, name) => {
    const stored = localStorage.getItem(name);
    const isCurrent = localStorage.getItem("next_shutdown") >= getDayValue();
    return renderDateInput(
      label,
      name,
      isCurrent && stored ? stored : getDayValue(DEFAULT_DAYS[name]),
    );
  };
  const fields = [
    renderDate("This shutdown", "shutdown"),
    renderDate("The next one", "next_shutdown"),
  ];
  const planner = renderForm(fields, "Show the plan", async (query) => {
    const plan = await fetchJson("shutdown-plan", query);
    Object.entries(query).forEach((entry) => localStorage.setItem(...entry));
    return renderPlan(plan, query);
  });
  const form = planner.querySelector("form");
  form.classList.add("screen-only");
  queueMicrotask(() => form.isConnected && form.requestSubmit());
  return [h("h1", "Shutdown plan"), planner];
}
