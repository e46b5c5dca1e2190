// The upload of a registered chain's videos, and the list of its surveys.

import { MAX_FILE_NAME_LENGTH, callApi, fetchImage, fetchItems, uploadFile } from "../api.js";
import { h, patchChildren, renderPanel, renderTable, setChildren, setImageBlob } from "../dom.js";
import { formatDate, formatLength, formatPercent, formatSentence } from "../format.js";
import { renderButton, renderForm, renderInput, showDialog, showFormDialog } from "../forms.js";
import { formatWear, renderDateInput, renderVerdict } from "../register.js";
import { measureReference } from "./photo.js";
import { renderScaleFields } from "./true-scale.js";

const VIDEO_TYPES = "video/*,.mts,.m2ts,.ts";
const MAX_LISTED_JOINTS = 5;
const RENUMBERED = "so its links have new numbers, and no growth is known";
const MATCH_TEXTS = {
  first: "This survey gave the links their numbers.",
  matched: "Matched link to link: each link has the same number as before.",
  "not a whole lap": "Not matched: it does not show a whole lap, so its links have no numbers.",
  "other link count": `Not matched: the number of links has changed, ${RENUMBERED}.`,
  "not recognized": `Not matched: it does not look like the earlier surveys, ${RENUMBERED}.`,
};

export function renderUploadPanel(path, getChain, onQueued) {
  const progress = h("p.row", { hidden: true });
  const showProgress = (stage, value) => {
    progress.hidden = false;
    setChildren(progress, h("progress", { value, ariaLabel: stage }), stage);
  };
  const fileField = renderInput("Video", { type: "file", accept: VIDEO_TYPES, required: true });
  const [scaleFields, getReference] = renderScaleFields(`image/*,${VIDEO_TYPES}`, () => ({
    pitch_mm: getChain().pitch_mm,
  }));
  async function uploadVideo(values) {
    const [file] = fileField.control.files;
    const query = { ...values, name: file.name.slice(0, MAX_FILE_NAME_LENGTH) };
    try {
      const reference = getReference();
      if (reference) {
        const { pitch_mm } = getChain();
        Object.assign(query, await measureReference(reference, { pitch_mm }, showProgress));
      }
      await uploadFile(`${path}/surveys`, file, query, showProgress);
    } finally {
      progress.hidden = true;
    }
    fileField.control.value = "";
    await onQueued();
    return "The video is stored. You can close this page.";
  }
  const fields = [fileField, renderDateInput("Recorded on", "date"), scaleFields];
  const panel = renderPanel(
    "Survey by video",
    h("p", "Record a taut, straight run for more than one lap, from the same side every time."),
    renderForm(fields, "Upload", uploadVideo),
    progress,
  );
  panel.classList.add("screen-only");
  return panel;
}

const formatGrowth = (pct) => (pct > 0 ? "+" : "") + formatPercent(pct);

function renderWorstJoints(links) {
  const rows = links
    .filter(({ joint_pct }) => joint_pct != null)
    .sort((a, b) => b.joint_pct - a.joint_pct)
    .slice(0, MAX_LISTED_JOINTS)
    .map(({ link, pitch_mm, joint_pct, growth_pct }) => [
      link,
      formatLength(pitch_mm),
      formatPercent(joint_pct),
      formatGrowth(growth_pct),
    ]);
  return renderTable(["Link", "Length", "Joint wear", "Growth"], rows);
}

// Returns { element, refreshSurveys }. `onChange` is called when a survey ends or is withdrawn.
export function renderSurveyList(view, path, onChange) {
  const container = h("div");
  let doneKey = null;
  let links = [];

  async function showImage({ id, result }) {
    const image = h("img", { alt: "The longest link" });
    setImageBlob(image, (await fetchImage(`${path}/surveys/${id}/picture.jpg`)).blob);
    const closeButton = renderButton("Close", () => dialog.close());
    const dialog = showDialog("wide", h("h2", `Link ${result.worst_link}`), image, closeButton);
  }
  async function cancelSurvey({ id, state }) {
    const sendRequest = () => callApi("DELETE", `${path}/surveys/${id}`);
    const warning = h("p", "It will no longer count in the trend and the forecast.");
    if (state === "done")
      await showFormDialog("Withdraw this survey?", warning, "Withdraw", sendRequest);
    else await sendRequest();
    await refreshSurveys();
  }
  function renderResult(survey, isNewest) {
    const { verdict, elongation_pct, u_pct, loop_links, match, reasons } = survey.result;
    return [
      h(
        "p",
        renderVerdict(verdict),
        ` ${formatWear(elongation_pct, u_pct)}`,
        loop_links && `, ${loop_links} links`,
      ),
      h("p", MATCH_TEXTS[match]),
      isNewest &&
        h(
          "ul",
          reasons.map((reason) => h("li", formatSentence(reason))),
        ),
      isNewest && loop_links && renderWorstJoints(links),
      h(
        "p.row.screen-only",
        renderButton("Show the longest link", () => showImage(survey)),
        renderButton("Withdraw", () => cancelSurvey(survey)),
      ),
    ];
  }
  function renderState(survey, isNewest) {
    const { state, progress, problem } = survey;
    if (state === "done") return renderResult(survey, isNewest);
    if (state === "cancelled") return h("p.muted", "Cancelled.");
    if (state === "failed") return h("p", `✕ ${formatSentence(problem)}`);
    const bar = state === "running" && h("progress", { value: progress, ariaLabel: "Measuring" });
    const cancelButton = renderButton("Cancel", () => cancelSurvey(survey));
    return h("p.row", bar, bar ? "Measuring" : "Waiting", cancelButton);
  }
  async function refreshSurveys() {
    const surveys = await fetchItems(`${path}/surveys`);
    surveys.sort((a, b) => Date.parse(b.time) - Date.parse(a.time));
    const done = surveys.filter(({ state }) => state === "done");
    const key = done.map(({ id }) => id).join();
    if (key !== doneKey) {
      const until = done.length ? new Date(Date.parse(done[0].time) + 1).toISOString() : null;
      links = until ? await fetchItems(`${path}/links`, { until }) : [];
      if (doneKey !== null) await onChange();
      doneKey = key;
    }
    const renderSurvey = (survey) =>
      h(
        "div.survey",
        { key: `${survey.id}` },
        h("b", `${formatDate(survey.time)} · ${survey.name}`),
        renderState(survey, survey === done[0]),
      );
    patchChildren(
      container,
      surveys.length ? surveys.map(renderSurvey) : h("p.muted", "None yet."),
    );
  }
  view.pollEvery(1500, refreshSurveys);
  return { element: renderPanel("Surveys", container), refreshSurveys };
}
