// The plant page's list of every chain in the register.

import { fetchItems } from "../api.js";
import { h, patchChildren, renderAnchor, renderTable } from "../dom.js";
import { formatPercent } from "../format.js";
import { renderButton, renderInput } from "../forms.js";
import {
  formatDay,
  formatSize,
  formatWear,
  getChainHref,
  renderNote,
  renderVerdict,
} from "../register.js";
import { renderBadge } from "../status.js";

const COLUMNS = ["Asset", "Chain", "State", "Wear", "Limit reached", "Next survey"];
const PAGE_SIZE = 100;
const EMPTY_TEXT = "The register is empty. Add a chain, or import a spreadsheet of past readings.";

function renderDueCell({ is_due, survey_due, line }) {
  if (is_due)
    return [
      renderBadge("warning", "Due"),
      renderNote(survey_due && `since ${formatDay(survey_due)}`),
    ];
  return line ? "Has a camera" : formatDay(survey_due);
}

function renderRow(chain) {
  const { worst_section_pct, limited_by, expected, earliest, latest } = chain;
  const cause = limited_by === "chain" ? "" : `a ${limited_by}; `;
  const range =
    earliest === latest ? "or before" : `${formatDay(earliest)} to ${formatDay(latest)}`;
  const cells = [
    [renderAnchor(getChainHref(chain.id), chain.asset), renderNote(chain.name)],
    formatSize(chain),
    [renderVerdict(chain.verdict), renderNote(chain.note)],
    [
      formatWear(chain.wear_pct, chain.u_pct),
      renderNote(worst_section_pct != null && `worst section ${formatPercent(worst_section_pct)}`),
    ],
    [formatDay(expected), expected && h("small", cause + range)],
    renderDueCell(chain),
  ];
  return { key: chain.id, cells };
}

export function renderChainList(view) {
  const container = h("div.annotated");
  let chains = null;
  let rowLimit = PAGE_SIZE;
  const searchField = renderInput("Search", { type: "search", oninput: updateList });
  const dueInput = h("input", { type: "checkbox", onchange: updateList });
  const dueText = h("span", "Only those due for a survey");
  function showMore() {
    rowLimit += PAGE_SIZE;
    updateList();
  }
  function updateList() {
    if (!chains) return;
    const query = searchField.control.value.trim().toLowerCase();
    const shown = chains.filter(
      ({ asset, name, chain, is_due }) =>
        (is_due || !dueInput.checked) &&
        [asset, name, chain].join(" ").toLowerCase().includes(query),
    );
    const dueCount = chains.filter(({ is_due }) => is_due).length;
    dueText.textContent = `Only those due for a survey (${dueCount} of ${chains.length})`;
    const emptyText = chains.length ? "No chain matches." : EMPTY_TEXT;
    patchChildren(
      container,
      renderTable(COLUMNS, shown.slice(0, rowLimit).map(renderRow), emptyText),
      shown.length > rowLimit && h("p", renderButton(`Show more of ${shown.length}`, showMore)),
    );
  }
  async function refreshChains() {
    chains = await fetchItems("chains");
    updateList();
  }
  view.pollWithEvents(20_000, refreshChains, 5000);
  const filters = h("div.row.screen-only", searchField, h("label.row", dueInput, dueText));
  return h("section.panel", { ariaLabel: "All chains" }, h("b", "All chains"), filters, container);
}
