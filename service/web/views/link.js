// The page of one link: its image, measurements, history and alarms.

import {
  MAX_PAGE_SIZE,
  fetchImage,
  fetchItems,
  fetchJson,
  getLineHref,
  getLinkHref,
  renderCsvButton,
} from "../api.js";
import { drawLinkChart } from "../charts.js";
import {
  h,
  patchChildren,
  renderAnchor,
  renderMetrics,
  renderPanel,
  setImageBlob,
} from "../dom.js";
import {
  formatCount,
  formatDateTime,
  formatDistance,
  formatLength,
  formatPercent,
  formatSentence,
} from "../format.js";
import { renderBadge, renderSimulatedBadge } from "../status.js";
import { renderAlarmList } from "./alarms.js";
import { renderTitle } from "./heading.js";

const ORIGIN_LABELS = {
  count: "link 0, the first one counted",
  mark: "the painted link",
  index: "the index link",
};

// The badge's level and text for each state of a link.
const STATE_BADGES = {
  ok: ["ok", "Within limits"],
  warning: ["warning", "Warning"],
  alarm: ["alarm", "Replace now"],
  unmeasured: ["unknown", "Not measured"],
  unknown: ["unknown", "Cannot tell"],
};

const getStaleReason = ({ sight, identity }) => sight ?? identity.reason;

// The badges are the link's. `link` is null until it has loaded.
function renderLinkHeading(view, link) {
  const { line, linkIndex } = view;
  const isStale = getStaleReason(line) != null;
  return [
    renderTitle(line, `link ${linkIndex}`),
    link && !(isStale && link.state === "ok") && renderBadge(...STATE_BADGES[link.state]),
    isStale && renderBadge("unknown", "Not seen"),
    line.simulated && renderSimulatedBadge(),
    h("div.row.actions.screen-only", renderNeighborAnchors(view)),
  ];
}

// `link` is the response of GET /links/{link}, and `finding` its item of GET /damage, if it has one.
function renderSummary({ line, linkIndex }, link, finding) {
  const { chain, identity, limits } = line;
  const staleReason = getStaleReason(line);
  const staleText = `? These figures are from its last pass, and are not being renewed: ${staleReason}.`;
  const uncertainty = link.u_mm && `± ${formatLength(link.u_mm, chain.units)}`;
  const origin = `${ORIGIN_LABELS[identity.origin]}, counting ${identity.numbers_rise}`;
  const reverseCount = (identity.links - linkIndex) % identity.links;
  const formatSpan = (mm) => formatDistance(mm, chain.units);
  const symbol = finding?.repeated ? "◆" : "◇";
  return [
    link.reason && h("p", h("b", formatSentence(link.reason))),
    staleReason && h("p", h("b", staleText)),
    renderMetrics(
      ["Length", formatLength(link.pitch_mm, chain.units), uncertainty],
      ["Joint wear", formatPercent(link.joint_pct), `limit ${limits.joint_pct} %`],
      [
        "Distance",
        formatSpan(link.distance_mm),
        `${formatCount(linkIndex, "link")} from ${origin}`,
      ],
      ["The other way", formatSpan(link.reverse_distance_mm), formatCount(reverseCount, "link")],
    ),
    finding &&
      h(
        "p",
        `${symbol} Its surface looked ${finding.kind} on ${formatCount(finding.looks, "lap")}.`,
      ),
  ];
}

function renderNeighborAnchors({ line, linkIndex }) {
  const linkCount = line.identity.links;
  const previousIndex = (linkIndex - 1 + linkCount) % linkCount;
  const nextIndex = (linkIndex + 1) % linkCount;
  return [
    h("a.button", { href: getLinkHref(line.id, previousIndex) }, `← ${previousIndex}`),
    h("a.button", { href: getLinkHref(line.id, nextIndex) }, `${nextIndex} →`),
  ];
}

export function renderLinkPage(view) {
  const { id, chain, identity } = view.line;
  const { linkIndex } = view;
  if (!(linkIndex >= 0 && linkIndex < identity.links))
    return renderPanel("There is no such link", renderAnchor(getLineHref(id), "Back to the line"));
  const path = `${view.path}/links/${linkIndex}`;
  const summary = h("div");
  const chart = h("div");
  const caption = h("p.muted");
  const image = h("img", { alt: `Link ${linkIndex}`, hidden: true, style: { width: "100%" } });
  const heading = h("div.title", renderLinkHeading(view, null));
  let link = null;
  let finding = null;
  let readings = null;

  function updatePage() {
    patchChildren(heading, renderLinkHeading(view, link));
    if (link) patchChildren(summary, renderSummary(view, link, finding));
    if (link && readings) drawLinkChart(chart, readings, link.pitch_mm, chain);
  }

  // The list of alarms calls this, so that both show the same moment.
  async function refreshLink() {
    link = await fetchJson(path);
    finding = (await fetchItems(`${view.path}/damage`)).find((item) => item.link === linkIndex);
    updatePage();
  }

  async function selectAlarms(alarms) {
    await refreshLink();
    return alarms.filter((alarm) => link.alarms.includes(alarm.id));
  }

  async function refreshImage() {
    const { blob, capturedAt } = await fetchImage(`${path}/picture.jpg`);
    setImageBlob(image, blob);
    caption.textContent = blob
      ? `Taken ${formatDateTime(capturedAt)}`
      : "Its image is taken when it next passes the camera.";
  }

  async function refreshHistory() {
    readings = await fetchItems(`${path}/history`, { limit: MAX_PAGE_SIZE });
    updatePage();
  }

  view.pollEvery(500, updatePage);
  view.pollWithEvents(5000, refreshImage);
  view.pollWithEvents(15_000, refreshHistory, 3000);
  const fileName = `${id}-link-${linkIndex}.csv`;
  const csvButton = renderCsvButton("Download CSV", `${path}/history`, fileName, MAX_PAGE_SIZE);
  const details = h(
    "div.stack",
    renderPanel("", summary),
    renderPanel("History", chart, csvButton),
  );
  const alarms = renderAlarmList(view, { standing: true }, "None on this link.", selectAlarms);
  return [
    heading,
    h("div.columns", renderPanel("", image, caption), details),
    renderPanel("Standing alarms", alarms),
  ];
}
