// The acceptance page: the steps of the open run, a run's report, and the list of all reports.

import { callApi, fetchItems, fetchJson, getLineHref, postJson } from "../api.js";
import { h, patchChildren, renderAnchor, renderPanel, renderTable } from "../dom.js";
import { formatDateTime, formatLength } from "../format.js";
import {
  renderActionButton,
  renderButton,
  renderEffects,
  renderForm,
  renderNumberInput,
  renderPrintButton,
  showFormDialog,
} from "../forms.js";
import {
  CHECKS,
  formatAnswer,
  formatEvent,
  renderReport,
  renderStateBadge,
} from "./acceptance-report.js";
import { renderTestMode } from "./test-mode.js";
import { previewWork, recordWork, renderCaliperInputs, toWork } from "./work.js";

// The report below it shows the outcome.
function renderCaliperForm(view, refreshRun) {
  const inputs = renderCaliperInputs(view, { pitches: 10 });
  return renderForm(inputs, "Record the reading", async (values) => {
    await recordWork(view, toWork(view, { ...values, kind: "caliper" }));
    inputs.at(-1).control.value = "";
    await refreshRun();
  });
}

// A correction withdraws the reading first, so that the new one is compared with the camera alone.
function renderReadingActions(view, reading, refreshRun) {
  let isWithdrawn = false; // so that the correction can be sent again after a failure
  async function withdrawReading() {
    if (!isWithdrawn) await callApi("DELETE", `${view.path}/maintenance/${reading.entry}`);
    isWithdrawn = true;
  }
  async function correctReading(values) {
    const work = toWork(view, { ...values, kind: "caliper" });
    await previewWork(view, work);
    await withdrawReading();
    await recordWork(view, work);
  }
  const length = formatLength(reading.mm, view.line.chain.units);
  const text = `The reading of ${length} no longer counts, for the run or for the line's scale. The report lists it as withdrawn.`;
  const renderDialogButton = (verb, renderFields, action) =>
    renderButton(verb, async () => {
      const fields = [h("p", text), renderFields()];
      if (await showFormDialog(`${verb} the reading`, fields, verb, action)) await refreshRun();
    });
  const renderFields = () => h("div.row", renderCaliperInputs(view, reading));
  return [
    renderDialogButton("Correct", renderFields, correctReading),
    renderDialogButton("Withdraw", () => null, withdrawReading),
  ];
}

function renderLensButtons(view, output) {
  const setCovered = async (covered) => {
    await callApi("PATCH", `${view.path}/settings`, { body: { "simulator.covered": covered } });
  };
  return [
    renderActionButton("Cover the simulated lens", output, () => setCovered(true)),
    renderActionButton("Uncover it", output, () => setCovered(null)),
  ];
}

// Asks about each event by itself, oldest first, so that a new one moves no button.
function renderQuestions({ name, events }, output, postAndRefresh) {
  const renderQuestion = (event) => {
    const renderAnswer = (text, passed) => {
      const body = { test: name, event: event.id, passed };
      const button = renderActionButton(text, output, () => postAndRefresh("/witness", body));
      return Object.assign(button, { key: `${name} ${event.id} ${text}` });
    };
    const answers =
      event.passed == null
        ? [renderAnswer("Yes", true), renderAnswer("No", false)]
        : [h("b", formatAnswer(event)), renderAnswer("Take the answer back", null)];
    const legend = h("legend", `${formatEvent(event)} ${CHECKS[name].question}`);
    return h("fieldset.row.question", { key: `${name} ${event.id}` }, legend, answers);
  };
  return events.toReversed().map(renderQuestion);
}

function describeOutcome({ checks, passed, state }) {
  if (state === "void") return ["the run is stored as void"];
  if (passed) return ["the run is stored as passed"];
  const describeCheck = (check) =>
    `${CHECKS[check.name].title}: ${check.passed == null ? "not done" : "failed"}`;
  return ["the run is stored as failed", ...checks.filter((c) => !c.passed).map(describeCheck)];
}

// Returns the panel with the steps, and a function that updates it for the newest run.
function createGuide(view, postAndRefresh, refreshRun) {
  const output = h("output");
  const lensButtons = h("div.row");
  const questions = { blind: h("div"), bits: h("div") };
  async function confirmFinish() {
    const effects = describeOutcome(await fetchJson(`${view.path}/acceptance`));
    const fields = [renderEffects(effects), h("p", "A stored report cannot be changed.")];
    return showFormDialog("Finish the run", fields, "Finish", () => postAndRefresh("/end"));
  }
  const caliperText =
    "Stop it, and measure the taut chain with a caliper, in three places if you can.";
  const lensText =
    "Run it again. Cover the lens until the fault rises and the PLC stops the line. Then uncover it.";
  const bitsText = "Watch the PLC while each of its bits is forced.";
  const steps = h(
    "ol.steps",
    h("li", "Let the chain run under its usual load until the laps are counted."),
    h("li", caliperText, renderCaliperForm(view, refreshRun)),
    h("li", lensText, lensButtons, questions.blind),
    h("li", bitsText, renderTestMode(view), questions.bits),
  );
  const finishButton = renderButton("Finish the run", confirmFinish, "primary");
  const panel = renderPanel("What to do", steps, h("p", finishButton), output);
  panel.classList.add("screen-only");
  panel.hidden = true;
  function updateGuide(run) {
    panel.hidden = run?.state !== "open";
    if (panel.hidden) return;
    const isSimulated = run.settings["camera.source"] === "simulator";
    patchChildren(lensButtons, isSimulated && renderLensButtons(view, output));
    for (const check of run.checks.filter(({ name }) => name in questions))
      patchChildren(questions[check.name], renderQuestions(check, output, postAndRefresh));
  }
  return [panel, updateGuide];
}

function renderReportList(view, runs, shownId) {
  const rows = runs.map((run) => {
    const href = getLineHref(view.lineId, `/acceptance/${run.id}`);
    const cells = [
      formatDateTime(run.started),
      run.started_by,
      renderStateBadge(run),
      run.id === shownId ? "Shown above" : renderAnchor(href, "Open"),
    ];
    return { key: run.id, cells };
  });
  const table = renderTable(["Begun", "By", "Result", "Report"], rows);
  return table && renderPanel("All reports", table);
}

function renderStartForm(view, postAndRefresh) {
  const lapsInput = renderNumberInput("Laps", "laps", { value: 25 });
  return renderForm(lapsInput, "Begin a new run", async (body) => {
    const startRun = async () => {
      await postAndRefresh("", body);
      location.hash = getLineHref(view.lineId, "/acceptance");
    };
    const run = await fetchJson(`${view.path}/acceptance`);
    if (!run) return startRun();
    const name = `the run of ${formatDateTime(run.started)}`;
    const effects = run.ended
      ? [`${name} keeps its report, under “All reports”`]
      : [
          `${name} ends unfinished, and cannot pass`,
          "its laps, readings and answers do not carry over",
        ];
    await showFormDialog("Begin a new run", renderEffects(effects), "Begin", startRun);
  });
}

function renderIntroduction() {
  const text =
    "No acceptance run has been made. A run checks the measurement against a caliper and the " +
    "PLC's response to a fault, and ends in a report to sign. Finish set-up steps 1 to 5 first.";
  return h("div", h("h1", "Acceptance"), h("p", text));
}

// It shows the report whose ID ends the URL, or else the newest.
export function renderAcceptancePage(view) {
  const path = `${view.path}/acceptance`;
  const reportId = location.hash.match(/\/acceptance\/(\d+)$/)?.[1];
  const reportPath = reportId ? `${path}/reports/${reportId}` : path;
  const report = h("div.stack");
  const reportList = h("div.screen-only");
  let requestCount = 0;

  async function postAndRefresh(subpath, body) {
    await postJson(path + subpath, body);
    await refreshRun();
  }

  async function refreshRun() {
    const requestNumber = ++requestCount;
    const [run, runs] = await Promise.all([fetchJson(reportPath), fetchItems(`${path}/reports`)]);
    if (requestNumber !== requestCount) return; // a poll must not undo a later refresh
    const renderActions = (reading) => renderReadingActions(view, reading, refreshRun);
    updateGuide(run);
    patchChildren(
      report,
      run ? renderReport(view.line, run, renderActions) : renderIntroduction(),
    );
    patchChildren(reportList, renderReportList(view, runs, run?.id));
  }

  const [guide, updateGuide] = createGuide(view, postAndRefresh, refreshRun);
  view.pollWithEvents(5000, refreshRun);
  const startForm = renderStartForm(view, postAndRefresh);
  startForm.querySelector("form").append(renderPrintButton());
  return [h("div.screen-only", startForm), guide, report, reportList];
}
