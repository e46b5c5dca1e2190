// A line's recordings, on its settings page.

import { callApi, downloadFile, fetchItems, postJson } from "../api.js";
import { h, patchChildren, renderPanel, renderTable } from "../dom.js";
import { formatCount, formatDateTime, formatNumber, toSentenceCase } from "../format.js";
import {
  renderActionButton,
  renderButton,
  renderForm,
  renderNumberInput,
  showFormDialog,
} from "../forms.js";

function renderRecordingRow(view, output, recording) {
  const { name, time, alarms, cause, frames, bytes, finished, problem } = recording;
  const path = `${view.path}/recordings/${name}`;
  const downloadRecording = () => downloadFile(`${path}/files.tar`, `${view.lineId}-${name}.tar`);
  const title = `Delete the recording of ${formatDateTime(time)}`;
  const loss = `Its ${formatCount(frames, "frame")} cannot be restored or replayed. Alarms and measurements are kept.`;
  const confirmDeletion = () =>
    showFormDialog(title, h("p", loss), "Delete", () => callApi("DELETE", path));
  const buttons = [
    renderActionButton("Download", output, downloadRecording),
    renderButton("Delete", confirmDeletion),
  ];
  const causeText = cause === "doubtful" ? "missed or doubtful pins" : cause;
  const cells = [
    formatDateTime(time),
    toSentenceCase(alarms[0]?.message ?? causeText),
    problem ? `${frames} ▲ Incomplete: ${problem}` : frames,
    formatNumber(bytes, 0, "MB", 2 ** 20),
    finished || problem ? h("div.row", buttons) : "Recording…",
  ];
  return { key: name, cells };
}

export function renderRecordingsPanel(view) {
  const path = `${view.path}/recordings`;
  const list = h("div");
  const output = h("output");
  view.pollEvery(2000, async () => {
    const recordings = await fetchItems(path);
    const rows = recordings.map((recording) => renderRecordingRow(view, output, recording));
    const columns = ["Time", "Why", "Frames", "Size", "Files"];
    patchChildren(list, renderTable(columns, rows, "There are none."));
  });
  const input = renderNumberInput("Seconds", "seconds", { value: 10 });
  const form = renderForm(input, "Record", async (values) => {
    await postJson(path, values);
    return "The recording has begun.";
  });
  return renderPanel("Recordings", form, list, output);
}
