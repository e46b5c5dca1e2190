// The calibration step of the set-up page. A new calibration is compared with the current one
// before it is applied, and the line can go back to any that it has used.

import { MAX_FILE_NAME_LENGTH, callApi, fetchImage, postJson, watchSession } from "../api.js";
import { h, renderMetrics, renderTable, setChildren, setImageBlob } from "../dom.js";
import {
  formatCount,
  formatDateTime,
  formatFraction,
  formatLength,
  formatNumber,
  formatPercent,
} from "../format.js";
import {
  getFormValues,
  renderActionButton,
  renderButton,
  renderEffects,
  renderForm,
  renderInput,
  renderNumberInput,
  runAction,
  showFormDialog,
} from "../forms.js";
import { renderPagedList } from "../paged-list.js";

const VERDICT_LABELS = {
  good: "✓ Good",
  differs: "▲ It differs",
  untried: "? Not tried",
  wrong: "✕ Refused",
};
const REUSE_EFFECTS = ["the line measures with it from now on", "its laps count again"];
const REVERSION_EFFECTS = [
  "the line measures with it from now on",
  "the later calibrations are withdrawn, and their laps leave the trend and the links' histories",
  "“Use it again” brings a withdrawn one back, with its laps",
];
const COMPARISON_ROWS = [
  ["Frames measured", (stats) => formatFraction(stats.measured)],
  ["Wear in view", (stats) => formatPercent(stats.elongation_pct)],
  ["Correction of the outer links", (stats) => formatPercent(stats.correction_pct)],
  ["Scatter between links", (stats) => formatPercent(stats.scatter_pct)],
  ["Pins out of round", (stats) => formatNumber(stats.oval_pct, 1, "%")],
];

function renderComparison(trial) {
  const rows = COMPARISON_ROWS.map(([label, formatStats]) => [
    label,
    trial.old ? formatStats(trial.old) : "–",
    formatStats(trial.new),
  ]);
  return renderTable([`On ${trial.frames} live frames`, "In use", "New"], rows);
}

// Presents a calibration that is not applied yet, with a button to apply it.
function renderCandidate(path, { calibration, trial }, details) {
  const output = h("output");
  const isGood = trial.verdict === "good";
  async function applyCalibration() {
    await postJson(`${path}/use`, { calibration, insist: !isGood });
    applyButton.remove();
    return "The line now measures with it.";
  }
  const applyButton = isGood
    ? renderActionButton("Use it", output, applyCalibration, "primary")
    : renderActionButton("Use it anyway", output, applyCalibration);
  return [
    h("p", h("b", `${VERDICT_LABELS[trial.verdict]}: `), `${trial.reason}.`),
    trial.new && renderComparison(trial),
    details,
    h("p", trial.verdict === "wrong" ? "Nothing has changed." : applyButton),
    output,
  ];
}

function renderChainCalibration(view, path) {
  const fields = [
    renderNumberInput("Watch for (s)", "seconds", { value: 10 }),
    view.line.chain.kind === "offset" && renderNumberInput("Wear by hand (%)", "elongation_pct"),
  ];
  const calibrateFromChain = async (values) =>
    renderCandidate(path, await postJson(`${path}/chain`, { ...values, use: false }));
  return [
    h("h3", "The short way: from the running chain"),
    h("p.muted", "This needs no board, only the right pitch. Let the taut chain run."),
    renderForm(fields, "Calibrate from the chain", calibrateFromChain),
  ];
}

const renderBoardFit = (result, units) => [
  renderMetrics(
    ["Error", formatNumber(result.rms_px, 2, "px")],
    ["Coverage", formatFraction(result.coverage)],
    ["Focal length", formatNumber(result.focal_px, 0, "px")],
    ["Distance", formatLength(result.distance_mm, units, 0)],
  ),
  result.left_out.map((reason) => h("p", `▲ Left out: ${reason}.`)),
];

function ignoreForbidden(error) {
  if (error.status !== 403) throw error;
}

function renderBoardCalibration(view, path) {
  const photosPath = `${path}/photos`;
  const output = h("output");
  const photoList = h("ul.photos");
  const uploadQueue = []; // photos wait here until the board form is valid
  const boardForm = h(
    "form.row",
    { onchange: () => uploadQueue.length && uploadPhotos([]) },
    renderNumberInput("Inner corners across", "across", { value: 9 }),
    renderNumberInput("Inner corners down", "down", { value: 6 }),
    renderNumberInput("Square (mm)", "square_mm"),
    renderNumberInput("ChArUco marker (mm)", "marker_mm", { required: false }),
  );

  // Calls a route that responds with the photo list, displays the list, and returns its summary.
  async function updatePhotos(method, subpath = "") {
    const { photos, plane, items } = await callApi(method, photosPath + subpath);
    showPhotos(items);
    return `${formatCount(photos, "photo")} of the board, and ${plane ? "one" : "none"} on the pins.`;
  }

  function showPhotos(items) {
    setChildren(photoList, items.map(renderPhoto));
    clearButton.hidden = !items.length;
  }

  function renderPhoto({ id, name }) {
    const image = h("img", { alt: "" });
    fetchImage(`${photosPath}/${id}`)
      .then(({ blob }) => setImageBlob(image, blob))
      .catch(() => {}); // the name identifies a photo without its thumbnail
    const button = renderActionButton("Remove", output, () => updatePhotos("DELETE", `/${id}`));
    button.ariaLabel = `Remove ${name}`;
    return h("li", image, id === "plane" && h("b", "On the pins:"), name, button);
  }

  // For an undefined file the server captures a frame. `plane`: the board lies on the pins.
  const uploadPhotos = (files, plane) =>
    runAction(output, async () => {
      uploadQueue.push(...files.map((file) => ({ file, plane })));
      if (!boardForm.checkValidity())
        return `Give the board's sizes above to send ${formatCount(uploadQueue.length, "photo")}.`;
      const board = getFormValues(boardForm);
      const errors = [];
      for (const { file, plane } of uploadQueue.splice(0)) {
        const name = file?.name.slice(0, MAX_FILE_NAME_LENGTH);
        const query = { ...board, plane, name };
        await callApi("POST", photosPath, { query, body: file }).catch((error) =>
          errors.push(h("p", `▲ ${file?.name ?? "Not kept"}: ${error.message}`)),
        );
      }
      return [await updatePhotos("GET"), errors];
    });

  function renderPhotoInputs(captureText, uploadText, { plane }) {
    const capturePhoto = () => boardForm.reportValidity() && uploadPhotos([undefined], plane);
    const onchange = ({ target }) => {
      uploadPhotos([...target.files], plane);
      target.value = "";
    };
    const properties = { type: "file", accept: "image/*", multiple: !plane, onchange };
    const fileInput = renderInput(uploadText, properties);
    return h("fieldset.row", renderButton(captureText, capturePhoto), fileInput);
  }

  async function calibrateFromBoard(values) {
    if (!boardForm.reportValidity()) throw new Error("Give the board's sizes first.");
    const result = await postJson(path, { ...getFormValues(boardForm), ...values, use: false });
    return renderCandidate(path, result, renderBoardFit(result, view.line.chain.units));
  }

  async function clearPhotos() {
    let summary = await updatePhotos("GET");
    const photoCount = photoList.childElementCount;
    if (!photoCount) return summary;
    const effects = renderEffects([
      `${formatCount(photoCount, "photo")} of the board will be deleted, and cannot be restored`,
      "the calibration in use stays as it is, but a new one from a board needs new photos",
    ]);
    const deletePhotos = async () => (summary = await updatePhotos("DELETE"));
    await showFormDialog("Remove all photos", effects, "Remove", deletePhotos);
    return summary;
  }

  // Only an admin may list the photos.
  watchSession(view, async (isSignedIn) => {
    showPhotos([]);
    if (isSignedIn) await updatePhotos("GET").catch(ignoreForbidden);
  });
  const thicknessInput = renderNumberInput("Board thickness (mm)", "thickness_mm", {
    inputMode: "text", // it can be negative, and a phone's decimal keypad may have no minus sign
  });
  const clearButton = renderActionButton("Remove all photos", output, clearPhotos);
  return [
    h("h3", "The exact way: from a board"),
    h(
      "p.muted",
      "Take about 15 photos of a flat board, tilted each way and out to the corners; then one with it lying on the pins' faces. Take it away before you calibrate.",
    ),
    boardForm,
    renderPhotoInputs("Capture", "Or upload photos", { plane: false }),
    renderPhotoInputs("Capture it lying on the pins", "Or upload that photo", { plane: true }),
    output,
    photoList,
    h("p", clearButton),
    renderForm(thicknessInput, "Calibrate from the board", calibrateFromBoard),
  ];
}

// Resolves to the response, or to null if the user cancels.
async function confirmChange(path, { calibration, withdrawn }, title) {
  let result = null;
  const [route, body] = withdrawn
    ? ["use", { calibration, insist: true }]
    : ["back", { calibration }];
  const postChange = async () => (result = await postJson(`${path}/${route}`, body));
  const effects = renderEffects(withdrawn ? REUSE_EFFECTS : REVERSION_EFFECTS);
  const heading = calibration ? `Calibration ${calibration}` : "The calibration before";
  await showFormDialog(heading, effects, title, postChange);
  return result;
}

function renderCalibrationRow(path, summary) {
  const { calibration, time, actor, in_use, withdrawn, laps } = summary;
  const title = withdrawn ? "Use it again" : "Go back to it";
  const cells = [
    calibration,
    time ? formatDateTime(time) : "–",
    actor ?? "–",
    withdrawn ? `${laps}, withdrawn` : laps,
    in_use ? "In use" : renderButton(title, () => confirmChange(path, summary, title)),
  ];
  return { key: calibration, cells };
}

function renderCalibrationTable(path, calibrations) {
  const rows = calibrations.map((summary) => renderCalibrationRow(path, summary));
  return rows.length > 1 && renderTable(["Calibration", "Applied", "Who", "Laps", "State"], rows);
}

export function renderCalibration(view) {
  const path = `${view.path}/calibration`;
  const status = h("span");
  const output = h("output");
  const revertButton = renderActionButton("Go back to the one before", output, async () => {
    const result = await confirmChange(path, {}, "Go back to it");
    return (
      result && `The line is back on calibration ${result.calibration}: ${result.trial.reason}.`
    );
  });
  view.pollEvery(500, () => {
    const id = view.line.calibration;
    status.textContent = id ? `Calibration ${id} is in use.` : "The line has no calibration yet.";
  });
  const sections = [renderChainCalibration(view, path), renderBoardCalibration(view, path)];
  const list = renderPagedList(view, "/calibration", {}, (items) => {
    revertButton.hidden = items.filter(({ withdrawn }) => !withdrawn).length < 2;
    return renderCalibrationTable(path, items);
  });
  return [h("div.row", status, revertButton), output, list, sections];
}
