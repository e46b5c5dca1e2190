// The maintenance page: the work sheet, and below it the work log.

import { fetchImage, fetchJson, getLinkHref, scalePollInterval } from "../api.js";
import { h, patchChildren, renderAnchor, renderMetrics, renderPanel, renderTable } from "../dom.js";
import {
  formatCount,
  formatDateTime,
  formatDistance,
  formatDuration,
  formatPercent,
  formatUrgency,
  toSentenceCase,
} from "../format.js";
import { renderButton, renderPrintButton } from "../forms.js";
import { renderHeading } from "./heading.js";
import { recordWork, renderWorkLog } from "./work.js";

const MAX_THUMBNAILS = 30;

// Renders the reasons for which a list of links to replace is incomplete or out of date.
export function renderCaveats({ identity: { links, reason } }, workSheet) {
  const { whole_chain, unplaced, unmeasured } = workSheet;
  const caveats = [
    whole_chain && `■ Replace the whole chain: ${whole_chain}.`,
    ...unplaced.map((message) => `■ Not on this list, since its link is not known: ${message}.`),
    !links && `? The links have no numbers yet: ${reason}.`,
    links && reason && `? Links are not identified now, so this may be out of date: ${reason}.`,
    unmeasured > 0 && `? Not measured: ${formatCount(unmeasured, "link")}.`,
  ];
  return caveats.filter(Boolean).map((caveat) => h("p", h("b", caveat)));
}

function renderPieceRow(view, piece, thumbnailUrl) {
  const { units } = view.line.chain;
  const { first, last, links, worst_link, to_bay_mm, to_bay_s } = piece;
  const name = links === 1 ? `Link ${first}` : `Links ${first} to ${last}`;
  const outcome = links === 1 ? "has been replaced by a new one" : "have been replaced by new ones";
  const recordReplacement = () =>
    recordWork(view, { kind: "replaced", first, links }, `${name} ${outcome}.`);
  const cells = [
    [h("b", name), h("p", formatCount(links, "link"))],
    formatUrgency(piece.when),
    [
      renderAnchor(getLinkHref(view.lineId, worst_link), toSentenceCase(piece.reason)),
      thumbnailUrl && h("img.thumbnail", { src: thumbnailUrl, alt: `Link ${worst_link}` }),
    ],
    formatDistance(piece.distance_mm, units),
    [formatDistance(to_bay_mm, units), to_bay_s != null && `, in ${formatDuration(to_bay_s)}`],
    renderButton("Record as replaced", recordReplacement),
  ];
  return { key: first, cells };
}

function renderRepairOutcome({ action, time, detail }) {
  const outcome = action === "repair_confirmed" ? "✓ Confirmed" : "▲ Not confirmed";
  return h("p", `${outcome} ${formatDateTime(time)}: ${detail}.`);
}

function renderWorkSheet(view, workSheet, thumbnailUrls) {
  const { identity } = view.line;
  const { pieces, whole_chain } = workSheet;
  const columns = ["Piece", "When", "Why", "From link 0", "To the bay", "Done"];
  const renderRow = (piece) => renderPieceRow(view, piece, thumbnailUrls.get(piece.worst_link));
  return [
    renderCaveats(view.line, workSheet),
    renderTable(columns, pieces.map(renderRow), !whole_chain && "None among the links measured."),
    renderMetrics(
      ["Cuts", workSheet.cuts ?? "–"],
      ["New links", workSheet.new_links],
      ["Wear before", formatPercent(workSheet.elongation_pct)],
      ["Wear afterwards", formatPercent(workSheet.after_pct)],
    ),
    h("p.muted", `Numbers rise ${identity.numbers_rise}.`),
    workSheet.awaited.length > 0 &&
      h("p", "? A repair is recorded, and is checked when its new links next pass."),
    workSheet.outcomes.map(renderRepairOutcome),
  ];
}

export function renderWorkPage(view) {
  const container = h("div");
  const plannedCheckbox = h("input", { type: "checkbox", onchange: refreshWorkSheet });
  const thumbnailUrls = new Map(); // by link index
  let thumbnailsKey = null;

  // Renumbering gives an index to another link, so the cache is valid for one numbering and list.
  async function loadThumbnails(linkIndexes) {
    const { links, origin } = view.line.identity;
    const key = [links, origin, linkIndexes].join();
    if (key !== thumbnailsKey) {
      thumbnailsKey = key;
      thumbnailUrls.forEach((url) => URL.revokeObjectURL(url));
      thumbnailUrls.clear();
    }
    for (const missingIndex of linkIndexes.filter((index) => !thumbnailUrls.has(index))) {
      const { blob } = await fetchImage(`${view.path}/links/${missingIndex}/picture.jpg`);
      if (blob) thumbnailUrls.set(missingIndex, URL.createObjectURL(blob));
    }
  }

  async function refreshWorkSheet() {
    const query = { planned: plannedCheckbox.checked };
    const workSheet = await fetchJson(`${view.path}/work-sheet`, query);
    await loadThumbnails(
      workSheet.pieces.slice(0, MAX_THUMBNAILS).map((piece) => piece.worst_link),
    );
    patchChildren(container, renderWorkSheet(view, workSheet, thumbnailUrls));
  }

  view.pollWithEvents(scalePollInterval(2000, view.line), refreshWorkSheet);
  const plannedLabel = h("label.row", plannedCheckbox, "Also what can wait");
  const logPanel = renderPanel("Record work", renderWorkLog(view));
  logPanel.classList.add("screen-only");
  return [
    renderHeading(view, "work sheet", { withAdvice: true }),
    h("div.row.screen-only", renderPrintButton("primary"), plannedLabel),
    renderPanel("To replace", container),
    logPanel,
  ];
}
