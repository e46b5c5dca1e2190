// The whole chain as a grid. A cell of several links shows the worst joint, and zooms in on a click.

import { fetchItems, getLinkHref, scalePollInterval } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { formatPercent, toCssPercent } from "./format.js";
import { renderButton } from "./forms.js";
import { SYMBOLS } from "./status.js";

const MAX_CELLS = 100;
const LINKS_PER_CELL = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000];
const MIN_MARKED_BAR_HEIGHT = 0.35; // as a fraction of the cell

const STATES_BY_URGENCY = ["alarm", "warning", "unmeasured", "unknown", "ok"];
const STATE_NOTES = { alarm: ", replace now", warning: ", warning", unmeasured: ", not measured" };

// `index` may be null or undefined. `end` is exclusive.
const isInRange = (index, start, end) => index != null && index >= start && index < end;

function renderLegend({ warning_pct }, linksPerCell, hasDamage) {
  return h(
    "small",
    `Each cell is ${linksPerCell > 1 ? `the worst of ${linksPerCell} links` : "a link"}. `,
    `${SYMBOLS.warning} from ${warning_pct} %, ${SYMBOLS.alarm} to replace now; `,
    "hatched is not measured.",
    hasDamage && " ◇ surface damage seen once, ◆ repeatedly.",
  );
}

export function renderChainMap(view) {
  const container = h("div");
  let links, damage;
  let zoomRange = null; // [start, end), or null for the whole chain

  function renderCell(start, end) {
    const { id, limits, identity } = view.line;
    const cellLinks = links.slice(start, end);
    const jointsPct = cellLinks.flatMap((link) => link.joint_pct ?? []);
    const worstPct = jointsPct.length ? Math.max(...jointsPct) : null;
    const findings = damage.filter(({ link }) => isInRange(link, start, end));
    const state = STATES_BY_URGENCY.find((name) => cellLinks.some((link) => link.state === name));
    const level = state === "alarm" || state === "warning" ? state : "ok";
    const minHeight = level === "ok" ? 0 : MIN_MARKED_BAR_HEIGHT;
    const height = toCssPercent(Math.max(minHeight, worstPct / limits.joint_pct));
    const isGroup = end - start > 1;
    const name = isGroup ? `Links ${start} to ${end - 1}, worst` : `Link ${start}:`;
    const notes = `${STATE_NOTES[state] ?? ""}${findings[0] ? `, ${findings[0].kind}` : ""}`;
    const title = `${name} ${formatPercent(worstPct)}${notes}`;
    const onclick = () =>
      isGroup ? setZoom([start, end]) : (location.hash = getLinkHref(id, start));
    const cell = h(
      state === "unmeasured" ? "button.unmeasured" : "button",
      { title, ariaLabel: title, onclick, key: `${start} ${end}` },
      h(`div.bar.${level}`, { style: { height } }, SYMBOLS[level]),
      h("small", start),
      findings.length > 0 && h("b", findings.some(({ repeated }) => repeated) ? "◆" : "◇"),
    );
    cell.classList.toggle("current", isInRange(identity.position, start, end));
    return cell;
  }

  function renderGrid() {
    const { limits, identity } = view.line;
    if (!links.length) return h("p.muted", `There is no map of links: ${identity.reason}.`);
    const [start, end] = zoomRange && zoomRange[1] <= links.length ? zoomRange : [0, links.length];
    const linksPerCell = LINKS_PER_CELL.find((count) => (end - start) / count <= MAX_CELLS);
    const cells = [];
    for (let index = start; index < end; index += linksPerCell)
      cells.push(renderCell(index, Math.min(index + linksPerCell, end)));
    const legend = renderLegend(limits, linksPerCell, damage.length > 0);
    const zoomOutButton = zoomRange && renderButton("Whole chain", () => setZoom(null));
    return [h("div.row", legend, zoomOutButton), h("div.chain-map", cells)];
  }

  function setZoom(range) {
    zoomRange = range;
    patchChildren(container, renderGrid());
  }

  view.pollWithEvents(scalePollInterval(2000, view.line), async () => {
    [damage, links] = await Promise.all([
      fetchItems(`${view.path}/damage`),
      fetchItems(`${view.path}/links`),
    ]);
    patchChildren(container, renderGrid());
  });
  view.pollEvery(500, () => {
    const { position } = view.line.identity;
    for (const cell of container.querySelectorAll(".chain-map button")) {
      const [start, end] = cell.key.split(" ").map(Number);
      cell.classList.toggle("current", isInRange(position, start, end));
    }
  });
  return container;
}
