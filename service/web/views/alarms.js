// The alarms page: active alarms, their history and the audit trail.

import {
  MAX_PAGE_SIZE,
  downloadFile,
  fetchImage,
  fetchItems,
  getLinkHref,
  postJson,
  renderCsvButton,
  session,
} from "../api.js";
import { h, renderAnchor, renderPanel, renderTable, setImageBlob } from "../dom.js";
import {
  formatCount,
  formatDateTime,
  formatDistance,
  formatNumber,
  toSentenceCase,
} from "../format.js";
import {
  renderActionButton,
  renderButton,
  renderCommentInput,
  renderSelect,
  showDialog,
  showFormDialog,
} from "../forms.js";
import { renderPagedList } from "../paged-list.js";
import { renderBadge } from "../status.js";
import { renderHeading } from "./heading.js";

const MAX_ALARMS_WITH_REMARKS = 2000;
const RECORDINGS_INTERVAL_MS = 4000;
const STATE_LABELS = {
  unacknowledged: "Not acknowledged",
  acknowledged: "Acknowledged",
  returned: "Over, not acknowledged",
  shelved: "Shelved",
  normal: "Over",
};
const SHELVE_MINUTES = [
  [30, "30 minutes"],
  [120, "2 hours"],
  [480, "8 hours"],
  [1440, "24 hours"],
  [0, "Take it off the shelf"],
];

async function showImageDialog(path, title) {
  const image = h("img", { alt: "The frame when the alarm rose" });
  const { blob } = await fetchImage(`${path}/picture.jpg`);
  setImageBlob(image, blob);
  const placeholder = !blob && h("p", "No image was kept.");
  const closeButton = renderButton("Close", () => dialog.close());
  const dialog = showDialog("wide", h("h2", title), image, placeholder, h("p", closeButton));
}

function showRecordingDialog(view, { name, time, frames, bytes, problem }, title) {
  const download = () =>
    downloadFile(`${view.path}/recordings/${name}/files.tar`, `${view.lineId}-${name}.tar`);
  const output = h("output");
  const size = `${formatCount(frames, "frame")}, ${formatNumber(bytes, 0, "MB", 2 ** 20)}`;
  const dialog = showDialog(
    "",
    h("h2", title),
    h("p", `Recorded ${formatDateTime(time)}: ${size}.`),
    problem && h("p", `▲ Incomplete: ${problem}.`),
    h("p.muted", "Unpack it, and play it with ", h("code", `pinpitch replay ${name}`), "."),
    h(
      "div.row",
      renderActionButton("Download", output, download, "primary"),
      renderButton("Close", () => dialog.close()),
    ),
    output,
  );
}

function showAcknowledgeDialog(path, title) {
  return showFormDialog(title, renderCommentInput(), "Acknowledge", async (values) => {
    const { acknowledged_by } = await postJson(`${path}/ack`, values);
    if (acknowledged_by === session.name) return;
    const suffix = values.comment && " Your comment has been added.";
    const message = h("p", `${acknowledged_by} acknowledged it before you.`, suffix);
    const closeButton = renderButton("Close", () => dialog.close());
    const dialog = showDialog("", h("h2", "Acknowledged already"), message, closeButton);
  });
}

function showShelveDialog(path, title) {
  const fields = [
    renderSelect("Shelve for", "minutes", SHELVE_MINUTES),
    renderCommentInput(),
    h("small", "Shelving never clears a PLC bit."),
  ];
  return showFormDialog(title, fields, "Shelve", (values) => postJson(`${path}/shelve`, values));
}

function renderAlarmState({ state, acknowledged, acknowledged_by, shelved_until }, remarks) {
  const acknowledgedBy = acknowledged && ` by ${acknowledged_by}`;
  if (state === "acknowledged") return [STATE_LABELS[state], acknowledgedBy];
  const shelvedBy = remarks.findLast(({ action }) => action === "shelved")?.actor;
  return [
    STATE_LABELS[state],
    state === "shelved" && shelvedBy && ` by ${shelvedBy}`,
    state === "shelved" && ` until ${formatDateTime(shelved_until)}`,
    acknowledged && h("small", ". Acknowledged", acknowledgedBy),
  ];
}

// An alarm that is over is not shown in its level's color, and its message is marked as past.
function renderAlarmRow(view, alarm, remarks, recording) {
  const { id, chain } = view.line;
  const isReturned = alarm.standing && !alarm.active;
  const message = isReturned ? `No longer so: ${alarm.message}` : toSentenceCase(alarm.message);
  const linkLabel = alarm.kind === "section_wear" ? "From link" : "Link";
  const causes = alarm.earlier_messages.join("; then ");
  const openRecording = (_path, title) => showRecordingDialog(view, recording, title);
  // The key keeps a click in progress on its button when another button disappears.
  const renderDialogButton = (text, openDialog, className) => {
    const path = `${view.path}/alarms/${alarm.id}`;
    const button = renderButton(text, () => openDialog(path, message), className);
    return Object.assign(button, { key: `${alarm.id} ${text}` });
  };
  const comments = remarks
    .filter(({ comment }) => comment)
    .map(({ actor, comment }) => h("p.muted", `${actor}: `, h("q", comment)));
  const canAcknowledge = alarm.standing && !alarm.acknowledged;
  const cells = [
    alarm.active ? renderBadge(alarm.severity) : toSentenceCase(alarm.severity),
    formatDateTime(alarm.raised_at),
    [message, causes && h("p.muted", `Earlier: ${causes}.`), comments],
    alarm.link != null && [
      renderAnchor(getLinkHref(id, alarm.link), `${linkLabel} ${alarm.link}`),
      h("small", ` ${formatDistance(alarm.distance_mm, chain.units)}`),
    ],
    renderAlarmState(alarm, remarks),
    h(
      "div.row",
      renderDialogButton("Picture", showImageDialog),
      recording && renderDialogButton("Recording", openRecording),
      canAcknowledge && renderDialogButton("Acknowledge", showAcknowledgeDialog, "primary"),
      alarm.standing && renderDialogButton("Shelve", showShelveDialog),
    ),
  ];
  return { key: alarm.id, cells };
}

// Returns a function that finds an alarm's ended recording. Polling keeps the recordings current.
function watchRecordings(view) {
  let recordings = [];
  view.pollEvery(RECORDINGS_INTERVAL_MS, async () => {
    const items = await fetchItems(`${view.path}/recordings`);
    recordings = items.filter(({ finished, problem }) => finished || problem);
  });
  return ({ id }) => recordings.find(({ alarms }) => alarms.some((other) => other.id === id));
}

// Lists the alarms that match `query` on the server, and that the async `select` then returns.
export function renderAlarmList(view, query, emptyText, select = (alarms) => alarms) {
  const findRecording = (view.findRecording ??= watchRecordings(view));
  let remarks = [];
  return renderPagedList(view, "/alarms", query, async (items) => {
    const alarms = await select(items);
    const ids = alarms.slice(0, MAX_ALARMS_WITH_REMARKS).map(({ id }) => id);
    // Active alarms are served even while the database fails. They then keep their last remarks.
    if (ids.length && !view.line.store_problem)
      remarks = await fetchItems(`${view.path}/remarks`, { alarm: ids }).catch(() => remarks);
    const findRemarks = ({ id }) => remarks.filter((remark) => remark.alarm === id);
    const rows = alarms.map((alarm) =>
      renderAlarmRow(view, alarm, findRemarks(alarm), findRecording(alarm)),
    );
    return renderTable(["Level", "Raised", "What", "Where", "State", "Actions"], rows, emptyText);
  });
}

function renderAuditTable(entries) {
  const rows = entries.map((entry) => [
    entry.id,
    formatDateTime(entry.time),
    entry.actor,
    entry.action.replaceAll("_", " "),
    entry.detail,
    entry.comment,
  ]);
  const columns = ["Entry", "Time", "Who", "Action", "Detail", "Comment"];
  return renderTable(columns, rows, "Nothing has happened yet.");
}

export function renderAlarmsPage(view) {
  const renderDownload = (name) => {
    const fileName = `${view.lineId}-${name}.csv`;
    return h("p", renderCsvButton("Download CSV", `${view.path}/${name}`, fileName, MAX_PAGE_SIZE));
  };
  const selectEnded = (alarms) => alarms.filter((alarm) => !alarm.standing);
  const history = renderAlarmList(view, {}, "None has ended yet.", selectEnded);
  const auditTrail = renderPagedList(view, "/audit", {}, renderAuditTable);
  return [
    renderHeading(view, "alarms"),
    renderPanel("Standing", renderAlarmList(view, { standing: true }, "No alarm stands.")),
    renderPanel("History", history, renderDownload("alarms")),
    renderPanel("Audit trail", auditTrail, renderDownload("audit")),
  ];
}
