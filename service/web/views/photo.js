// The page that measures an uploaded photo or video.

import { MAX_FILE_NAME_LENGTH, callApi, saveBlob, surveyVideo } from "../api.js";
import { h, renderMetrics, renderPanel, renderTable, setChildren } from "../dom.js";
import {
  formatCount,
  formatLength,
  formatPercent,
  formatSentence,
  toSentenceCase,
} from "../format.js";
import {
  renderButton,
  renderForm,
  renderInput,
  renderNumberInput,
  renderSelect,
} from "../forms.js";
import { renderBadge } from "../status.js";
import { renderScaleFields } from "./true-scale.js";

const VERDICT_STATES = { good: "ok", plan: "warning", replace: "alarm", "cannot tell": "unknown" };
const UNIT_OPTIONS = [
  ["metric", "mm"],
  ["inch", "inches"],
];
const FLAG_OPTIONS = [
  ["", "no"],
  ["true", "yes"],
];
const ACCEPTED_TYPES = "image/*,video/*,.heic,.heif,.hif,.mts,.m2ts,.ts";
const MAX_LISTED_LINKS = 10;
const EDITED_MESSAGE = "▲ The form has changed since this was sent: press Measure for its values.";

// Browsers report no MIME type for some files from phones and recorders.
const isPhoto = (file) => file.type.startsWith("image/") || /\.(hei[cf]|hif)$/i.test(file.name);
const renderJpeg = (alt, base64) =>
  base64 && h("img", { alt, src: `data:image/jpeg;base64,${base64}` });
const renderListItem = (text) => h("li", formatSentence(text));
const renderList = (texts) => h("ul", texts.map(renderListItem));

// The advice names the command's options in parentheses, which this page does not have.
const removeOptions = (text) => text.replaceAll(/ \(--[\w-]+\)/g, "");

const renderSummary = ({ verdict, elongation_pct, u_pct, reasons, advice }) => [
  h("p", renderBadge(VERDICT_STATES[verdict], toSentenceCase(verdict))),
  elongation_pct != null &&
    renderMetrics(["Wear", formatPercent(elongation_pct), `± ${formatPercent(u_pct)}`]),
  renderList(reasons),
  advice.length > 0 && [h("h2", "For a better answer"), renderList(advice.map(removeOptions))],
];

// Resolves to the query parameters that describe a new chain's photo or video.
export async function measureReference(file, { chain, pitch_mm }, onProgress) {
  const query = { chain, pitch_mm, name: file.name.slice(0, MAX_FILE_NAME_LENGTH) };
  const result = isPhoto(file)
    ? await callApi("POST", "photo", { query, body: file })
    : (await surveyVideo(file, query, onProgress)).survey;
  if (result.relative_pct == null)
    throw new Error(`${file.name} cannot be the reference: ${result.reasons[0]}.`);
  return { reference_pct: result.relative_pct, reference_u_pct: result.relative_u_pct };
}

async function measurePhoto(file, values) {
  const { units } = values;
  const query = { ...values, name: file.name.slice(0, MAX_FILE_NAME_LENGTH) };
  const result = await callApi("POST", "photo", { query, body: file });
  const rows = result.spacings.map((spacing) => [
    `${spacing.from} to ${spacing.to}`,
    spacing.pitches,
    formatLength(spacing.mm, units),
    formatLength(spacing.u_mm, units),
    spacing.outer && "outer link",
  ]);
  const details = h(
    "div.stack",
    renderSummary(result),
    result.valid && renderTable(["Pins", "Pitches", "Length", "±", "Scale from"], rows),
  );
  return [
    renderJpeg("The photo with its pins, numbered as in the table", result.overlay_jpeg),
    details,
  ];
}

async function measureVideo(file, values, onProgress) {
  const query = { ...values, name: file.name.slice(0, MAX_FILE_NAME_LENGTH) };
  const { survey, report_html, worst_jpeg } = await surveyVideo(file, query, onProgress);
  const { units } = values;
  const rows = survey.links
    .filter((link) => link.pitch_mm != null)
    .sort((a, b) => b.pitch_mm - a.pitch_mm)
    .slice(0, MAX_LISTED_LINKS)
    .map((link) => [link.link, formatLength(link.pitch_mm, units), formatPercent(link.joint_pct)]);
  const report = new Blob([report_html], { type: "text/html" });
  const details = h(
    "div.stack",
    renderSummary(survey),
    renderList(survey.notes),
    rows.length > 0 && [
      h("h2", `The longest of ${formatCount(survey.links.length, "link")}`),
      renderTable(["Link", "Length", "Joint wear"], rows),
    ],
    renderButton("Save the report, with every link", () => saveBlob(report, "chain-survey.html")),
  );
  return [renderJpeg("The longest link", worst_jpeg), details];
}

function renderResultTitle(file, { chain, pitch_mm }) {
  const hasUnit = /[^\d\s.,]/.test(pitch_mm);
  const pitch = pitch_mm && `pitch ${pitch_mm}${hasUnit ? "" : "\u00a0mm"}`;
  return h("h2.result-title", [file.name, chain, pitch].filter(Boolean).join(" · "));
}

// A dropped file is put into `fileInput`, and its form is submitted.
function renderDropzone(fileInput, ...children) {
  const dropzone = h("div.dropzone", children);
  dropzone.ondragover = (event) => {
    event.preventDefault();
    dropzone.classList.add("drag-over");
  };
  dropzone.ondragleave = () => dropzone.classList.remove("drag-over");
  dropzone.ondrop = (event) => {
    event.preventDefault();
    dropzone.classList.remove("drag-over");
    if (!event.dataTransfer.files.length) return;
    fileInput.files = event.dataTransfer.files;
    fileInput.dispatchEvent(new Event("input", { bubbles: true }));
    fileInput.form.requestSubmit();
  };
  return dropzone;
}

export function renderPhotoPage() {
  const progress = h("p.row", { hidden: true });
  const showProgress = (stage, value) => {
    progress.hidden = false;
    setChildren(progress, h("progress", { value, ariaLabel: stage }), stage);
  };
  const [scaleFields, getReference] = renderScaleFields(ACCEPTED_TYPES);
  const fields = [
    renderInput("Photo or video", { type: "file", accept: ACCEPTED_TYPES, required: true }),
    renderInput("Chain", { name: "chain", placeholder: "ANSI 80, 16B-1, bicycle", maxLength: 40 }),
    renderInput("or pitch (mm)", { name: "pitch_mm", placeholder: "100, or 4in", maxLength: 40 }),
    renderNumberInput("Teeth of the largest sprocket", "sprocket_teeth", { required: false }),
    renderSelect("Strands run in step", "twin_strands", FLAG_OPTIONS),
    renderSelect("Fixed centres", "fixed_centers", FLAG_OPTIONS),
    renderSelect("Show", "units", UNIT_OPTIONS),
    scaleFields,
  ];
  const fileInput = fields[0].control;
  let editCount = 0;
  const form = renderForm(fields, "Measure", async (values) => {
    const [file] = fileInput.files;
    const submittedEditCount = editCount;
    const measureFile = isPhoto(file) ? measurePhoto : measureVideo;
    try {
      const reference = getReference();
      if (reference) Object.assign(values, await measureReference(reference, values, showProgress));
      const result = await measureFile(file, values, showProgress);
      // A video takes minutes, so its result is kept, under a note.
      const note = editCount !== submittedEditCount && h("p", h("b", EDITED_MESSAGE));
      return [note, h("div.columns", renderResultTitle(file, values), result)];
    } finally {
      progress.hidden = true;
    }
  });
  // A verdict must not stay under another file, chain or scale than its own.
  form.oninput = () => {
    editCount++;
    if (form.querySelector(".result-title")) setChildren(form.querySelector("output"));
  };
  const instructions = h(
    "p",
    "Drop in a side view of a taut, straight run of chain with six or more pins. ",
    "A video of more than one lap gives every link.",
  );
  const caveat = "A slack run hides its wear. Offset (cranked) chain needs a scale card.";
  const dropzone = renderDropzone(fileInput, instructions, h("p.muted", caveat), form, progress);
  return [h("h1", "Measure a photo or a video"), renderPanel("", dropzone)];
}
