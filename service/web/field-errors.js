// Shows a failed request's errors at the fields that they concern, with labels in place of keys.

import { h } from "./dom.js";
import { formatSentence } from "./format.js";

// A key such as `pitch_mm` or `chain.links`. Code in backticks is matched so that it stays as it is.
const KEY_PATTERN = /`[^`]*`|\b[a-z]+(?:[._][a-z]+)+\b/g;
let messageCount = 0;

// Returns an error with `details` in the form of the API's validation errors.
export function createValidationError(details) {
  const message = details.map((detail) => formatDetail(detail, [])).join(" ");
  return Object.assign(new Error(message), { details });
}

const quoteLabel = (field) => `“${field.labels[0].firstChild.textContent}”`;

const findField = (fields, key) =>
  fields.find(({ name }) => name === key || name.endsWith(`.${key}`));

// Returns the sentence of one error, and adds the fields that it concerns to `invalidFields`.
function formatDetail({ loc = [], msg, type = "value_error" }, fields, invalidFields = new Set()) {
  const replaceKey = (key) => {
    const field = findField(fields, key);
    if (field) invalidFields.add(field);
    return field && quoteLabel(field);
  };
  const key = String(loc.at(-1) ?? "");
  const subject = replaceKey(key) ?? key.replaceAll("_", " ");
  const text = msg.replace(KEY_PATTERN, (match) => replaceKey(match) ?? match);
  const sentence = type === "value_error" ? text.replace(/\.$/, "") : `${subject} ${text}`;
  const startsWithName = /^\w+[._]\w/.test(sentence); // of a file or a key, whose case matters
  return startsWithName ? `${sentence}.` : formatSentence(sentence);
}

export function clearFieldErrors(scope) {
  for (const message of scope.querySelectorAll(".field-error")) message.remove();
  for (const field of scope.querySelectorAll("[aria-invalid]")) {
    field.removeAttribute("aria-invalid");
    field.removeAttribute("aria-describedby");
  }
}

// Marks the visible fields in `scope` that `error` concerns, and focuses the first. Returns the
// text that remains to be shown.
export function showFieldErrors(scope, error) {
  const fields = [...scope.querySelectorAll("label > [name]")].filter(
    (field) => field.name && !field.closest("[hidden]"),
  );
  const markedFields = new Set();
  const unplacedTexts = [];
  for (const detail of error.details ?? [{ msg: error.message }]) {
    const invalidFields = new Set();
    const text = formatDetail(detail, fields, invalidFields);
    const message = h("p.field-error", { id: `field-error-${messageCount++}` }, `✕ ${text}`);
    const lastField = fields.findLast((field) => invalidFields.has(field));
    if (lastField) lastField.labels[0].after(message);
    else unplacedTexts.push(text);
    for (const field of invalidFields) {
      field.ariaInvalid = "true";
      field.setAttribute("aria-describedby", message.id);
      markedFields.add(field);
    }
  }
  const [firstField] = markedFields;
  firstField?.focus({ preventScroll: true });
  firstField?.scrollIntoView({ block: "center" });
  const summary = firstField && `Check ${[...markedFields].map(quoteLabel).join(" and ")}.`;
  return [...unplacedTexts, summary].filter(Boolean).join(" ");
}
