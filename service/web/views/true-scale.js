// The photo page's fields that give a photo or a video a true scale.

import { downloadFile } from "../api.js";
import { h } from "../dom.js";
import {
  getFormValues,
  renderButton,
  renderInput,
  renderNumberInput,
  renderSelect,
} from "../forms.js";

const CARD_TIMEOUT_MS = 120_000;

const renderLengthInput = (label, name) => renderInput(label, { name, maxLength: 40 });
const renderHint = (text) => h("p.muted", text);

function renderCardFields(getChain) {
  const downloadCard = () => {
    const { chain, pitch_mm } = getChain(button.form);
    const options = { query: { chain, pitch_mm }, timeoutMs: CARD_TIMEOUT_MS };
    return downloadFile("card", "scale-card.pdf", options);
  };
  const button = renderButton("Get the card to print", downloadCard);
  return [
    renderLengthInput("Check length on the print (mm)", "card_mm"),
    renderLengthInput("Thickness, plus any gap (mm)", "card_height_mm"),
    button,
    renderHint("Glue it to a flat board, cut out its window, and lay both its ends on pins."),
  ];
}

// Returns the fields, and a function that returns the reference's file if that method is chosen.
// `getChain(form)` returns { chain, pitch_mm } for the card.
export function renderScaleFields(acceptedTypes, getChain = getFormValues) {
  const referenceField = renderInput("The same make when new", {
    type: "file",
    accept: acceptedTypes,
  });
  const methods = {
    "not known": [],
    "a scale card": renderCardFields(getChain),
    "a reference": [referenceField, renderHint("Record the new one under tension.")],
    "a caliper reading": [
      renderLengthInput("Length, centre to centre (mm)", "caliper_mm"),
      renderNumberInput("Over so many links (even)", "caliper_pitches", { required: false }),
    ],
    "an outer link": [renderLengthInput("Outer link, pin to pin (mm)", "outer_link_mm")],
  };
  const options = Object.keys(methods).map((name) => [name, name]);
  const select = renderSelect("True scale from", "", options);
  const groups = Object.values(methods).map((fields) => h("div.row", { hidden: true }, fields));
  // A form leaves out the fields of a hidden group.
  select.control.onchange = () =>
    groups.forEach((group, index) => {
      group.hidden = index !== select.control.selectedIndex;
      for (const input of group.querySelectorAll("input:not(.number)"))
        input.required = !group.hidden;
    });
  const referenceInput = referenceField.control;
  const getReference = () => referenceInput.required && referenceInput.files[0];
  return [h("fieldset.row.full-width", select, groups), getReference];
}
