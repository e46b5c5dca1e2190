// The set-up page: the steps from aiming the camera to the acceptance run.

import { callApi, fetchJson, getLineHref, postJson } from "../api.js";
import { renderCamera } from "../camera.js";
import { h, patchChildren, renderAnchor, renderMetrics, renderPanel } from "../dom.js";
import { formatNumber, toSentenceCase } from "../format.js";
import { renderActionButton, showFormDialog } from "../forms.js";
import { createPixelPicker } from "../pixel-picker.js";
import { renderCalibration } from "./calibration.js";
import { renderHeading } from "./heading.js";
import { renderWorkLog } from "./work.js";

const MAX_SATURATED_FRACTION = 0.05;
const MIN_GRAY_LEVEL = 40; // of 255
const MIN_PIN_PX = 40;
const MAX_PIN_PX = 400;
const MIN_PIN_COUNT = 5;
const MOVED_MESSAGE = "The chain has moved or is not seen: stop it, and point the link out again.";
const ACCEPTANCE_NOTES = {
  open: "A run is under way.",
  outdated: "▲ The line has changed since it passed.",
  failed: "■ The last run failed.",
  void: "■ The last run is void, because the line changed during it.",
};

// Renders a panel with a status badge. `isDone` is called with the line.
function renderStep(view, { title, isDone, isOptional = false }, ...children) {
  const badge = h("span");
  view.pollEvery(500, () => {
    const done = isDone(view.line);
    badge.className = `badge ${done || isOptional ? "ok" : "unknown"}`;
    badge.textContent = done ? "✓ Done" : isOptional ? "Optional" : "To do";
  });
  return renderPanel([title, " ", badge], children);
}

// Returns a warning, or null if the exposure is good.
function checkExposure({ saturated, grey }) {
  if (saturated > MAX_SATURATED_FRACTION) return "▲ too bright: shorten the exposure";
  return grey < MIN_GRAY_LEVEL ? "▲ dark: add light" : null;
}

// Returns a warning, or null if the pins' size is good.
function checkPinSize({ pin_px }) {
  if (pin_px == null) return "▲ none found";
  if (pin_px < MIN_PIN_PX) return "▲ small: move closer";
  return pin_px > MAX_PIN_PX ? "▲ large: move back" : null;
}

function renderAimStep(view) {
  const container = h("div");
  let maxSharpness = 0;
  let isAimed = false;
  view.pollEvery(700, async () => {
    const aim = await fetchJson(`${view.path}/aim`);
    isAimed = false;
    if (!aim) return patchChildren(container, h("p.muted", "The camera sends no frames."));
    maxSharpness = Math.max(maxSharpness, aim.sharpness);
    const exposureWarning = checkExposure(aim);
    const sizeWarning = checkPinSize(aim);
    const countWarning = aim.pins < MIN_PIN_COUNT ? "▲ five or more cancel sway" : null;
    isAimed = !exposureWarning && !sizeWarning && !countWarning;
    const sharpnessNote = `highest so far ${formatNumber(maxSharpness, 0)}`;
    const metrics = renderMetrics(
      ["Exposure", formatNumber(aim.grey, 0, "of 255"), exposureWarning ?? "good"],
      ["Sharpness", formatNumber(aim.sharpness, 0), sharpnessNote],
      ["Pin size", formatNumber(aim.pin_px, 0, "px"), sizeWarning ?? "good"],
      ["Pins in view", aim.pins, countWarning ?? "good"],
    );
    patchChildren(container, metrics);
  });
  return renderStep(view, { title: "1. Aim and focus", isDone: () => isAimed }, container);
}

function renderRunStep(view, pickPixel) {
  const path = `${view.path}/run`;
  const controls = h("div.row");
  const output = h("output");
  async function selectRun() {
    if (!view.line.image_size) throw new Error("Calibrate first.");
    const pixel = await pickPixel("Now click a pin of the taut run.");
    return toSentenceCase((await postJson(path, pixel)).detail);
  }
  async function clearRun() {
    let entry = null;
    const text =
      "While two runs are in view and neither is chosen, nothing is measured, and the line loses its permit.";
    const deleteChoice = async () => (entry = await callApi("DELETE", path));
    await showFormDialog("Remove the choice", h("p", text), "Remove", deleteChoice);
    return entry && toSentenceCase(entry.detail);
  }
  view.pollEvery(500, () => {
    const pixel = view.line.chain.run_px;
    patchChildren(
      controls,
      renderActionButton("Choose the run", output, selectRun),
      pixel && renderActionButton("Remove the choice", output, clearRun),
      pixel && `Chosen: pixel ${pixel.join(", ")}`,
    );
  });
  const isDone = ({ chain, signals }) => chain.run_px != null || signals.valid === 1;
  const hint =
    "Only if two runs of chain are in view: choose the one under tension, since a slack run reads as new. After a change, the line may wait for a caliper reading.";
  return renderStep(view, { title: "3. Taut run", isDone }, h("p.muted", hint), controls, output);
}

function renderMarkStep(view, pickPixel) {
  const output = h("output");
  const button = renderActionButton("Point it out", output, async () => {
    const { motion, distance_m } = view.line;
    if (motion !== "stopped")
      throw new Error("Stop the chain with the painted link in view first.");
    const hasMoved = () => view.line.motion !== "stopped" || view.line.distance_m !== distance_m;
    const instruction = "Now click the painted link. Every link is then numbered from it.";
    const pixel = await pickPixel(instruction, () => hasMoved() && MOVED_MESSAGE);
    return toSentenceCase((await postJson(`${view.path}/mark`, { ...pixel, distance_m })).detail);
  });
  const isDone = ({ identity }) => identity.origin !== "count";
  const step = { title: "4. Painted link", isDone, isOptional: true };
  const hint =
    "Optional: paint one outer plate and point it out, so that people can find link 0 and count from it.";
  return renderStep(view, step, h("p.muted", hint), button, output);
}

// Returns steps 5 and 6, whose state the server gives.
function renderProofSteps(view) {
  const acceptanceNote = h("p");
  let setup = {};
  view.pollWithEvents(5000, async () => {
    setup = await fetchJson(`${view.path}/setup`);
    patchChildren(acceptanceNote, ACCEPTANCE_NOTES[setup.acceptance]);
  });
  const baselineStep = {
    title: "5. Baseline or caliper reading",
    isDone: () => setup.scale_checked,
  };
  const acceptanceStep = { title: "6. Acceptance", isDone: () => setup.acceptance === "passed" };
  const hint =
    "After one lap, record a caliper reading of the taut chain, or a baseline if it is new. That confirms the scale.";
  const href = getLineHref(view.lineId, "/acceptance");
  const anchor = renderAnchor(href, "Prove the line, and print its report");
  return [
    renderStep(view, baselineStep, h("p.muted", hint), renderWorkLog(view)),
    renderStep(view, acceptanceStep, acceptanceNote, h("p", anchor)),
  ];
}

export function renderSetupPage(view) {
  const camera = renderCamera(view, { isAiming: true });
  const [prompt, pickPixel] = createPixelPicker(view, camera);
  const calibrationStep = { title: "2. Calibrate", isDone: (line) => line.calibration != null };
  const leftColumn = h("div.stack", renderPanel("", prompt, camera), renderAimStep(view));
  const rightColumn = h(
    "div.stack",
    renderStep(view, calibrationStep, renderCalibration(view)),
    renderRunStep(view, pickPixel),
    renderMarkStep(view, pickPixel),
    renderProofSteps(view),
  );
  return [renderHeading(view, "set-up"), h("div.columns", leftColumn, rightColumn)];
}
