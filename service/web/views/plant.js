// The plant page: one card per line of this station and of the others, the most urgent first,
// and then the register of all chains.

import { fetchItems, getLineHref } from "../api.js";
import { h, patchChildren, renderMetrics } from "../dom.js";
import { formatSentence } from "../format.js";
import { renderButton } from "../forms.js";
import { getChainHref, showChainDialog } from "../register.js";
import {
  getTimeLeftMetric,
  getWearMetric,
  listOtherMessages,
  renderAdvice,
  renderBadge,
  renderCoverage,
  renderGauge,
  renderLineBadges,
} from "../status.js";
import { renderChainList } from "./chain-list.js";

const STATES_BY_URGENCY = ["alarm", "fault", "unknown", "warning", "ok"];
const WEAR_RANK_STEP_PCT = 5; // of limits.alarm_pct; steps keep noise from reordering the cards
const MAX_MESSAGES = 3;

// Returns the element with its sort keys.
function createCard(href, title, state, wearRank, badges, content) {
  const element = h(
    "a.panel",
    { href, key: href },
    h("div.title", h("h2", title), badges),
    content,
  );
  return { element, stateRank: STATES_BY_URGENCY.indexOf(state), wearRank };
}

function createLineCard(href, title, line) {
  const worstBp = Math.max(line.signals.held_bp, line.signals.section_bp ?? -Infinity);
  const wearRank = Math.round(worstBp / line.limits.alarm_pct / WEAR_RANK_STEP_PCT);
  return createCard(href, title, line.state, wearRank, renderLineBadges(line), [
    renderAdvice(line),
    listOtherMessages(line)
      .slice(0, MAX_MESSAGES)
      .map((message) => h("p", formatSentence(message))),
    line.store_problem && h("p", formatSentence(line.store_problem)),
    renderMetrics(getWearMetric(line), getTimeLeftMetric(line)),
    renderGauge(line),
    renderCoverage(line),
  ]);
}

function createStationCards({ name, url, problem, lines }) {
  if (problem) {
    const message = h("p", `Its lines are unknown: ${problem}.`);
    return [createCard(url, name, "fault", 0, renderBadge("fault"), message)];
  }
  return lines.map((line) =>
    createLineCard(`${url}/dashboard/${getLineHref(line.id)}`, `${name} · ${line.id}`, line),
  );
}

async function addChain() {
  const chain = await showChainDialog();
  if (chain) location.hash = getChainHref(chain.id);
}

export function renderPlantPage(view) {
  const container = h("div.cards");
  let stations = [];
  view.pollEvery(1000, async () => {
    try {
      stations = await fetchItems("stations");
    } catch (error) {
      stations = stations.map((station) => ({ ...station, problem: "this service does not say" }));
      throw error;
    }
  });
  view.pollEvery(500, () => {
    const localCards = view.lines.map((line) =>
      createLineCard(getLineHref(line.id), line.id, line),
    );
    const elements = [...localCards, ...stations.flatMap(createStationCards)]
      .sort((a, b) => a.stateRank - b.stateRank || b.wearRank - a.wearRank)
      .map(({ element }) => element);
    patchChildren(container, elements);
  });
  const actions = h(
    "div.row.screen-only",
    h("a.button", { href: "#/shutdown" }, "Shutdown plan"),
    renderButton("Add a chain", addChain),
    h("a.button", { href: "#/import" }, "Import readings"),
    h("a.button", { href: "#/labels" }, "QR labels"),
  );
  return [h("h1", "Plant"), container, actions, renderChainList(view)];
}
