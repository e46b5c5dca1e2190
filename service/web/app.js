// Entry point: routes between the pages, polls the lines' state and updates the banners.

import {
  endRevokedSession,
  fetchJson,
  getLineHref,
  getLinePath,
  session,
  setSession,
  showSignInDialog,
  signInFromUrl,
} from "./api.js";
import { h, patchChildren, renderAnchor, renderPanel, setChildren } from "./dom.js";
import { formatCount, formatDateTime, formatSentence } from "./format.js";
import { SYMBOLS, formatState, listOtherMessages } from "./status.js";
import { renderAcceptancePage } from "./views/acceptance.js";
import { renderAccessPage } from "./views/access.js";
import { renderAlarmsPage } from "./views/alarms.js";
import { renderChainPage } from "./views/chain.js";
import { renderImportPage } from "./views/import.js";
import { renderLabelsPage } from "./views/labels.js";
import { renderLinePage } from "./views/line.js";
import { renderLinkPage } from "./views/link.js";
import { renderPhotoPage } from "./views/photo.js";
import { renderPlantPage } from "./views/plant.js";
import { renderReportPage } from "./views/report.js";
import { renderSettingsPage } from "./views/settings.js";
import { renderSetupPage } from "./views/setup.js";
import { renderShutdownPage } from "./views/shutdown.js";
import { renderWorkPage } from "./views/work-sheet.js";

const POLL_INTERVAL_MS = 500;
const REDRAW_INTERVAL_MS = 250;
const CONNECTION_TIMEOUT_MS = 2500;
const MAX_LINES_WITH_BANNERS = 3;
const SIGNED_OUT_MESSAGE =
  "✕ No line is shown until you sign in. The first token is in the data directory's admin-token.";
const LINE_PAGES = {
  "": renderLinePage,
  links: renderLinkPage,
  alarms: renderAlarmsPage,
  setup: renderSetupPage,
  settings: renderSettingsPage,
  acceptance: renderAcceptancePage,
  work: renderWorkPage,
  report: renderReportPage,
};
const PLANT_PAGES = {
  "": renderPlantPage,
  chains: renderChainPage,
  import: renderImportPage,
  labels: renderLabelsPage,
  shutdown: renderShutdownPage,
  photo: renderPhotoPage,
  access: renderAccessPage,
};
const LINE_TABS = {
  "": "Line",
  "/alarms": "Alarms",
  "/work": "Work",
  "/report": "Report",
  "/setup": "Set-up",
  "/settings": "Settings",
};

const plant = {
  lines: null, // null until the first response
  needsToken: false,
  lastResponseMs: performance.now(), // monotonic, for the timeout
  lastResponseDate: null, // wall clock, for display
};
let activeView = null;
let renderedLayoutKey = null; // null while no page is rendered

const findElement = (selector) => document.querySelector(selector);
const sleepFor = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const hasAlarmOrFault = ({ state }) => state === "alarm" || state === "fault";

// The fragment is #/SECTION or #/lines/ID/PAGE/LINK_INDEX.
function parseRoute() {
  const [section = "", encodedId, page = "", linkIndex] = location.hash.slice(2).split("/");
  const lines = section === "lines" ? plant.lines : null;
  const line = lines?.find(({ id }) => encodeURIComponent(id) === encodedId);
  return { section, line, page, linkIndex: Number(linkIndex) };
}

// Returns a string that changes with every event on a line.
const getRevisionKey = ({ revision, state, signals, limits, identity }) =>
  JSON.stringify([revision, state, signals.valid, limits, identity.links]);

// The argument of a page's render function: current data, and polling that ends on navigation.
class View {
  errors = new Map(); // the error message of each polling task whose last run failed

  constructor(lineId, linkIndex) {
    this.lineId = lineId;
    this.linkIndex = linkIndex;
    this.path = lineId && getLinePath(lineId);
  }

  get lines() {
    return plant.lines;
  }

  get line() {
    return plant.lines.find(({ id }) => id === this.lineId);
  }

  async #runTask(task) {
    try {
      await task();
      this.errors.delete(task);
    } catch (error) {
      if (error instanceof TypeError) console.error(error);
      this.errors.set(task, error.message);
    }
  }

  async pollEvery(intervalMs, task) {
    for (await sleepFor(0); activeView === this; await sleepFor(intervalMs))
      if (!plant.needsToken) await this.#runTask(task);
  }

  // Like pollEvery, but checks every `checkIntervalMs` for an event or a failed run, and then runs
  // `task` early. An event causes two runs, because the server stores it asynchronously.
  pollWithEvents(intervalMs, task, checkIntervalMs = intervalMs / 10) {
    let previousKey = null;
    let pendingRuns = 0;
    let dueAtMs = 0;
    const runIfDue = async () => {
      const key = (this.lineId ? [this.line] : plant.lines).map(getRevisionKey).join();
      if (key !== previousKey) pendingRuns = previousKey === null ? 1 : 2;
      previousKey = key;
      if (pendingRuns-- <= 0 && performance.now() < dueAtMs && !this.errors.has(task)) return;
      await this.#runTask(task);
      dueAtMs = performance.now() + intervalMs;
    };
    this.pollEvery(Math.max(checkIntervalMs, REDRAW_INTERVAL_MS), runIfDue);
  }
}

function renderNavigation(line) {
  const currentHref = location.hash || "#/";
  const renderTab = (href, text) =>
    h("a", { href, ariaCurrent: href === currentHref ? "page" : null }, text);
  const renderLineTab = ([subpath, text]) => renderTab(getLineHref(line.id, subpath), text);
  const lineTabs = line && Object.entries(LINE_TABS).map(renderLineTab);
  return [
    renderTab("#/", "Plant"),
    lineTabs ?? renderTab("#/shutdown", "Shutdown"),
    renderTab("#/photo", "Photo"),
  ];
}

function renderContent({ section, line, page }) {
  if (plant.needsToken || !plant.lines) return null;
  const renderPage = line ? LINE_PAGES[page] : PLANT_PAGES[section];
  if (renderPage) return renderPage(activeView);
  return renderPanel("There is no such page", renderAnchor("#/", "Back to the plant"));
}

function showPage() {
  const route = parseRoute();
  activeView = new View(route.line?.id, route.linkIndex);
  renderedLayoutKey = plant.needsToken ? null : getLayoutKey();
  const onlyLine = plant.lines?.length === 1 ? plant.lines[0] : null;
  setChildren(findElement("nav"), renderNavigation(route.line ?? onlyLine));
  setChildren(findElement("main"), renderContent(route));
}

const renderWarningBanner = (text) => h("div.banner.warning", `${SYMBOLS.warning} ${text}.`);

function renderLineBanners(line) {
  const { id, advice, sight, signals, test } = line;
  const renderBanner = (level, subpath, ...text) => {
    const properties = { href: getLineHref(id, subpath), key: id + level };
    return h(`a.banner.${level}`, properties, `${SYMBOLS[level]} ${id}: `, text);
  };
  const otherCount = listOtherMessages(line).length;
  const details = h(
    "span.details",
    advice.reason && ` ${formatSentence(advice.reason)}`,
    otherCount > 0 && ` (and ${otherCount} more)`,
  );
  const isUrgent = advice.level === "alarm" || advice.level === "fault";
  const isOccluded = advice.level === "alarm" && sight && !signals.idle;
  return [
    isUrgent && renderBanner(advice.level, "/alarms", `${advice.text}.`, details),
    isOccluded &&
      renderBanner("fault", "", "The chain is not seen", h("span.details", `: ${sight}.`)),
    advice.action === "check_scale" &&
      renderBanner(
        "warning",
        "/setup",
        "No permit until a baseline or a caliper reading is recorded",
      ),
    test && renderWarningBanner(`TEST MODE on ${id}, step ${signals.test_step}: ${test}`),
  ].filter(Boolean);
}

// The open line's banners come first, then those of lines in alarm. A printed page has only the
// banners of the lines that it is about.
function renderPlantBanners(lines, { line: openLine, section }) {
  const isPrinted = (line) => (openLine ? line?.id === openLine.id : section === "");
  const getClass = (line) => (isPrinted(line) ? "" : "screen-only");
  const getRank = ({ id, state }) => (id === openLine?.id ? 0 : state === "alarm" ? 1 : 2);
  const groups = lines
    .toSorted((a, b) => getRank(a) - getRank(b))
    .map((line) => h(`div.${getClass(line)}`, { key: line.id }, renderLineBanners(line)))
    .filter((group) => group.children.length);
  const omittedCount = groups.length - MAX_LINES_WITH_BANNERS;
  const omittedText = `■ and ${formatCount(omittedCount, "more line")}`;
  const storageError = lines[0]?.store_problem;
  const simulatedIds = (openLine ? [openLine] : lines)
    .filter(({ simulated }) => simulated && section !== "photo")
    .map(({ id }) => id);
  return [
    groups.slice(0, MAX_LINES_WITH_BANNERS),
    omittedCount > 0 && h(`a.banner.alarm.${getClass(null)}`, { href: "#/" }, omittedText),
    storageError && renderWarningBanner(`History is not being stored: ${storageError}`),
    simulatedIds.length > 0 &&
      h("div.banner.simulated", `SIMULATED: ${simulatedIds.join(", ")}. Not a live camera.`),
  ];
}

// Updates the banners, the document's title and the print header.
function updateStatus() {
  const { needsToken, lastResponseMs, lastResponseDate } = plant;
  const isOffline = !needsToken && performance.now() - lastResponseMs > CONNECTION_TIMEOUT_MS;
  const isCurrent = !isOffline && !needsToken;
  const lines = isCurrent ? (plant.lines ?? []) : [];
  const [pollError] = isCurrent ? activeView.errors.values() : [];
  const route = parseRoute();
  document.body.classList.toggle("offline", isOffline);
  // The page is hidden and not rebuilt, so that its forms keep their values if a token is revoked.
  findElement("main").hidden = needsToken;
  document.title = `${isOffline ? "✕ " : lines.some(hasAlarmOrFault) ? "■ " : ""}pinpitch`;
  const lineState = route.line && `${route.line.id}: ${formatState(route.line)}`;
  const header = ["pinpitch", formatDateTime(Date.now()), isOffline ? "state unknown" : lineState];
  setChildren(findElement("#print-header"), header.filter(Boolean).join(" · "));
  const since = lastResponseDate && `; the last answer came at ${formatDateTime(lastResponseDate)}`;
  patchChildren(
    findElement("#banners"),
    needsToken && h("div.banner.stale", SIGNED_OUT_MESSAGE),
    isOffline && h("div.banner.stale", "✕ Connection lost. Nothing below is current", since, "."),
    pollError && h("div.banner.stale", `✕ Part of this page is not current: ${pollError}`),
    renderPlantBanners(lines, route),
  );
}

// Returns a string that changes whenever the page has to be rebuilt.
const getLayoutKey = () =>
  JSON.stringify(plant.lines?.map(({ id, chain }) => [id, chain.units, chain.kind]));

async function refreshLines() {
  const { token } = session;
  let lines = null;
  try {
    lines = (await fetchJson("lines", {}, CONNECTION_TIMEOUT_MS)).items;
  } catch (error) {
    if (error.status !== 401) return;
  }
  if (token !== session.token) return; // the response is for the previous session
  plant.needsToken = !lines;
  plant.lastResponseMs = performance.now();
  if (lines) Object.assign(plant, { lines, lastResponseDate: new Date() });
  else if (token) endRevokedSession();
  if (lines && renderedLayoutKey !== getLayoutKey()) showPage();
}

async function pollLines() {
  while (true) {
    if (session.token || !plant.needsToken) await refreshLines();
    await sleepFor(POLL_INTERVAL_MS);
  }
}

const accountButton = findElement("#account");
const updateAccountButton = () =>
  setChildren(accountButton, session.token ? `Sign out ${session.name}` : "Sign in");

function signOut() {
  plant.needsToken = true;
  showPage(); // empties it, since the next user must not see this one's page
  setSession(null, null);
}

accountButton.onclick = () => (session.token ? signOut() : showSignInDialog());
addEventListener("session", updateAccountButton);
addEventListener("session", refreshLines);
addEventListener("hashchange", signInFromUrl);
addEventListener("hashchange", showPage);
addEventListener("beforeprint", updateStatus);
// The browser then scrolls a focused element into view below the sticky banners.
new ResizeObserver(([{ target }]) =>
  document.documentElement.style.setProperty("--banners-height", `${target.offsetHeight}px`),
).observe(findElement("#banners"));
const signIn = signInFromUrl();
updateAccountButton();
showPage();
updateStatus();
setInterval(updateStatus, REDRAW_INTERVAL_MS);
signIn.then(pollLines);
