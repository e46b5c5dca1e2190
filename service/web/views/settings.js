// The settings page: a line's settings, its test mode and its recordings.

import { callApi, fetchJson, postJson } from "../api.js";
import { h, renderAnchor, renderPanel } from "../dom.js";
import {
  renderActionButton,
  renderEffects,
  renderForm,
  renderNumberInput,
  renderSelect,
  showFormDialog,
} from "../forms.js";
import {
  EDITABLE_KEYS,
  FIELD_GROUPS,
  formatChange,
  formatSetting,
  getOptionText,
  getSettingLabel,
  toDisplayValue,
  toSettingValue,
} from "../settings-fields.js";
import { renderHeading } from "./heading.js";
import { renderRecordingsPanel } from "./recordings.js";
import { renderTestMode } from "./test-mode.js";

const BOOLEAN_VALUES = { true: true, false: false }; // a select's values are strings

function renderChanges({ items }, units) {
  const renderChange = (change) => h("p", formatChange(change, units));
  return items.length ? items.map(renderChange) : "Nothing has changed.";
}

function renderField(key, { options, isSigned }, units) {
  const label = getSettingLabel(key, units);
  const renderOption = (value) => [value, getOptionText(value)];
  if (options) return renderSelect(label, key, options.map(renderOption));
  // A phone's decimal keypad may have no minus sign.
  return renderNumberInput(label, key, { required: false, ...(isSigned && { inputMode: "text" }) });
}

function renderFieldGroups(units) {
  return Object.entries(FIELD_GROUPS).map(([title, fields]) => {
    const inputs = Object.entries(fields).map(([key, field]) => renderField(key, field, units));
    return h("fieldset.row.full-width", h("legend", title), inputs);
  });
}

function renderSettingsPanel(view) {
  const path = `${view.path}/settings`;
  const { units } = view.line.chain;
  const form = renderForm(renderFieldGroups(units), "Save", saveSettings);
  const inputs = form.querySelector("form").elements;
  let loadedSettings = null;

  const formatInput = (key, settings) => String(toDisplayValue(key, settings[key], units) ?? "");
  const isEdited = (key) =>
    loadedSettings && inputs[key].value !== formatInput(key, loadedSettings);

  // Sends only the edited fields, so that it does not overwrite another user's change.
  async function saveSettings(values) {
    if (!loadedSettings) throw new Error("The settings have not been read yet.");
    const getValue = (key) =>
      BOOLEAN_VALUES[values[key]] ?? toSettingValue(key, values[key], units);
    const editedKeys = EDITABLE_KEYS.filter(isEdited);
    const body = Object.fromEntries(editedKeys.map((key) => [key, getValue(key) ?? null]));
    let changes = null;
    const patchSettings = async () => (changes = await callApi("PATCH", path, { body }));
    const preview = await postJson(`${path}/preview`, body);
    if (preview.effects.length) {
      const summary = [h("div", renderChanges(preview, units)), renderEffects(preview.effects)];
      await showFormDialog("Change the settings", summary, "Save", patchSettings);
    } else await patchSettings();
    if (!changes) return "Nothing is saved.";
    await loadSettings(editedKeys);
    const renderLowered = (key) =>
      h("p", `▲ The drive tolerates less: ${formatSetting(key, loadedSettings[key], units)}.`);
    const loweredKeys = editedKeys.filter((key) => body[key] > loadedSettings[key]);
    return [renderChanges(changes, units), loweredKeys.map(renderLowered)];
  }

  // A field with an unsaved edit keeps its value.
  async function loadSettings(savedKeys = []) {
    const { settings } = await fetchJson(path);
    for (const key of EDITABLE_KEYS)
      if (!isEdited(key) || savedKeys.includes(key)) inputs[key].value = formatInput(key, settings);
    loadedSettings = settings;
  }

  view.pollWithEvents(5000, loadSettings);
  const hint =
    "They are saved in the line's file and hold at once. An empty field takes its default.";
  return renderPanel("Settings", h("p.muted", hint), form);
}

// It is a panel of its own, since its errors concern the file's keys and not the form's fields.
function renderReloadPanel(view) {
  const output = h("output");
  const reloadFiles = async () =>
    renderChanges(await postJson(`${view.path}/settings/reload`), view.line.chain.units);
  const button = renderActionButton("Reload the line's files", output, reloadFiles);
  return renderPanel("After editing a file by hand", button, output);
}

export const renderSettingsPage = (view) => [
  renderHeading(view, "settings"),
  renderSettingsPanel(view),
  renderReloadPanel(view),
  renderPanel("Test mode", renderTestMode(view)),
  renderRecordingsPanel(view),
  renderPanel("Access", renderAnchor("#/access", "Make and revoke tokens")),
];
