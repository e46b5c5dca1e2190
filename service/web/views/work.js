// The work log: the form that records work, and the entries.

import { callApi, postJson } from "../api.js";
import { h, renderTable } from "../dom.js";
import { formatDateTime, formatSentence, getLengthUnit, toSentenceCase } from "../format.js";
import {
  renderButton,
  renderCommentInput,
  renderEffects,
  renderForm,
  renderNumberInput,
  renderSelect,
  showFormDialog,
} from "../forms.js";
import { renderPagedList } from "../paged-list.js";
import { localizeText, toDisplayValue } from "../settings-fields.js";

// `fields` are the form's inputs for that kind of work, and `optional` those that may stay empty.
const WORK_KINDS = {
  caliper: { title: "Caliper reading", fields: ["first", "pitches", "mm"], optional: ["first"] },
  lubricated: { title: "Lubricated" },
  note: { title: "Note" },
  baseline: { title: "Baseline of a new chain" },
  replaced: {
    title: "Links replaced",
    fields: ["first", "links", "new_links"],
    optional: ["first", "new_links"],
  },
  removed: { title: "Links removed", fields: ["first", "links"] },
  new_chain: { title: "New chain fitted" },
  camera_checked: { title: "Camera checked after it moved" },
};
const KINDS_WITHOUT_CONFIRMATION = ["caliper", "lubricated", "note"];
const WITHDRAWAL_HINT = "A wrong entry can be withdrawn, which undoes this.";

const formatDetail = (view, { detail }) =>
  toSentenceCase(localizeText(detail, view.line.chain.units));

// Converts a form's values, whose length is in the line's units, to the body of a request.
export const toWork = (view, values) => ({
  ...values,
  mm: values.mm && values.mm * getLengthUnit(view.line.chain.units).unitMm,
});

async function postWork(view, subpath, work) {
  try {
    return await postJson(`${view.path}/maintenance${subpath}`, work);
  } catch (error) {
    const { units } = view.line.chain;
    error.message = localizeText(error.message, units);
    for (const detail of error.details ?? []) detail.msg = localizeText(detail.msg, units);
    throw error;
  }
}

// Resolves to what `work` would change, or rejects if it does not fit the chain.
export const previewWork = async (view, work) => (await postWork(view, "/preview", work)).effects;

// Resolves to the new log entry, or to undefined if the user cancels the confirmation.
export async function recordWork(view, work, introduction) {
  let entry;
  const submitWork = async () => (entry = await postWork(view, "", work));
  if (KINDS_WITHOUT_CONFIRMATION.includes(work.kind)) return submitWork();
  const effects = renderEffects(await previewWork(view, work));
  const fields = [introduction && h("p", introduction), effects, h("p.muted", WITHDRAWAL_HINT)];
  await showFormDialog(WORK_KINDS[work.kind].title, fields, "Record", submitWork);
  return entry;
}

// `reading` has the initial values.
export function renderCaliperInputs(view, { first, pitches, mm } = {}) {
  const { units } = view.line.chain;
  const length = toDisplayValue("length_mm", mm, units) ?? "";
  return [
    renderNumberInput("First link", "first", { value: first ?? "", required: false }),
    renderNumberInput("Pitches", "pitches", { value: pitches ?? "" }),
    renderNumberInput(`Length (${getLengthUnit(units).unit})`, "mm", { value: length }),
  ];
}

function renderWorkForm(view) {
  const kindOptions = Object.entries(WORK_KINDS).map(([kind, { title }]) => [kind, title]);
  const kindSelect = renderSelect("Work", "kind", kindOptions);
  const inputs = [
    ...renderCaliperInputs(view),
    renderNumberInput("Number of links", "links"),
    renderNumberInput("New links, if not as many", "new_links"),
  ];
  kindSelect.onchange = () => {
    const { fields = [], optional = [] } = WORK_KINDS[kindSelect.control.value];
    for (const input of inputs) {
      input.hidden = !fields.includes(input.control.name);
      input.control.required = !input.hidden && !optional.includes(input.control.name);
    }
  };
  kindSelect.onchange();
  const commentInput = renderCommentInput();
  return renderForm([kindSelect, inputs, commentInput], "Record", async (values) => {
    const entry = await recordWork(view, toWork(view, values));
    if (!entry) return "Nothing is recorded.";
    // Values that stayed would go into the next entry unnoticed.
    for (const input of [...inputs, commentInput]) input.control.value = "";
    return formatDetail(view, entry);
  });
}

function confirmWithdrawal(view, entry) {
  const title = `Withdraw: ${WORK_KINDS[entry.action].title}`;
  const text = `${formatSentence(formatDetail(view, entry))} Later entries and measurements are kept.`;
  const deleteEntry = () => callApi("DELETE", `${view.path}/maintenance/${entry.id}`);
  return showFormDialog(title, h("p", text), "Withdraw", deleteEntry);
}

function renderWorkTable(view, entries) {
  const rows = entries.map((entry) => {
    const cells = [
      formatDateTime(entry.time),
      entry.actor,
      WORK_KINDS[entry.action].title,
      [formatDetail(view, entry), entry.comment && h("p", h("q", entry.comment))],
      renderButton("Withdraw", () => confirmWithdrawal(view, entry)),
    ];
    return { key: entry.id, cells };
  });
  return renderTable(["Time", "Who", "Work", "Detail", "Undo"], rows, "No work has been recorded.");
}

export const renderWorkLog = (view) => [
  renderWorkForm(view),
  renderPagedList(view, "/maintenance", {}, (entries) => renderWorkTable(view, entries)),
];
