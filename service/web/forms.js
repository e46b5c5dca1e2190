// Buttons, inputs, forms and dialogs. Every one of them displays the error of a failed action.

import { h, setChildren } from "./dom.js";
import { clearFieldErrors, createValidationError, showFieldErrors } from "./field-errors.js";
import { formatSentence } from "./format.js";

const MAX_COMMENT_LENGTH = 2000;
const NUMBER_PATTERN = /^[-+]?(\d+[.,]?\d*|[.,]\d+)$/;
const AMBIGUOUS_COMMA_PATTERN = /^[-+]?[1-9]\d{0,2},\d{3}$/; // it could separate thousands

function showToast(text) {
  const toast = document.querySelector("#toast");
  const dismissButton = renderButton("Dismiss", () => setChildren(toast));
  setChildren(toast, h("span", `✕ ${text}`), dismissButton);
}

// Displays the result or the error of `action` in `output`. Resolves to whether it succeeded.
export async function runAction(output, action) {
  const scope = output.closest("dialog, .panel") ?? output.parentElement ?? output;
  clearFieldErrors(scope);
  output.className = "";
  setChildren(output, "Working…");
  try {
    setChildren(output, await action());
    return true;
  } catch (error) {
    output.className = "error";
    setChildren(output, showFieldErrors(scope, error));
    return false;
  }
}

// An error of `action` is displayed as a toast.
export function renderButton(text, action, className = "") {
  const onclick = async () => {
    try {
      await action();
    } catch (error) {
      showToast(`${text}: ${error.message}`);
    }
  };
  return h(`button.${className}`, { type: "button", onclick }, text);
}

// The result or the error of `action` is displayed in `output`.
export const renderActionButton = (text, output, action, className) =>
  renderButton(text, () => runAction(output, action), className);

export const renderPrintButton = (className) => renderButton("Print", () => print(), className);

export const renderInput = (label, properties) => h("label", label, h("input", properties));

// It is a text field, because type="number" silently drops a decimal comma in some locales, and
// changes its value with the mouse wheel. Only the server checks the range.
export function renderNumberInput(label, name, properties) {
  const defaults = { className: "number", inputMode: "decimal", autocomplete: "off" };
  return renderInput(label, { name, ...defaults, required: true, ...properties });
}

export const renderCommentInput = () =>
  renderInput("Comment", { name: "comment", maxLength: MAX_COMMENT_LENGTH });

// `options` are [value, text].
export function renderSelect(label, name, options) {
  const optionElements = options.map(([value, text]) => h("option", { value }, text));
  return h("label", label, h("select", { name }, optionElements));
}

// Returns the number in a field, which may have a decimal comma.
function parseNumber({ name, value }) {
  const text = value.trim().replace("\u2212", "-");
  const decimal = text.replace(",", ".");
  const createError = (msg) => createValidationError([{ loc: [name], msg, type: "number" }]);
  if (!NUMBER_PATTERN.test(text)) throw createError("must be a number");
  if (AMBIGUOUS_COMMA_PATTERN.test(text))
    throw createError(`is ambiguous: write ${decimal} or ${text.replace(",", "")}`);
  return Number(decimal);
}

// Returns the values of the visible, non-empty fields by name. Number fields give numbers.
export const getFormValues = (form) =>
  Object.fromEntries(
    [...form.elements]
      .filter((input) => input.name && input.value !== "" && !input.closest("[hidden]"))
      .map((input) => [input.name, input.matches(".number") ? parseNumber(input) : input.value]),
  );

// The handler passes the form's values to `action`, and ignores submissions while that is pending.
function createSubmitHandler(output, action) {
  let isPending = false;
  return async (event) => {
    event.preventDefault();
    if (isPending) return;
    isPending = true;
    await runAction(output, () => action(getFormValues(event.target)));
    isPending = false;
  };
}

export function renderForm(fields, submitText, action) {
  const output = h("output");
  const onsubmit = createSubmitHandler(output, action);
  return h("div", h("form.row", { onsubmit }, fields, h("button.primary", submitText)), output);
}

// Lists what an action will change.
export function renderEffects(sentences) {
  const renderItem = (sentence) => h("li", formatSentence(sentence).replaceAll(" %", "\u00a0%"));
  return h("ul.effects", sentences.map(renderItem));
}

export function showDialog(className, ...children) {
  const dialog = h(`dialog.${className}`, { onclose: () => dialog.remove() }, children);
  dialog.ariaLabel = dialog.querySelector("h2").textContent;
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// Resolves to true once `action` has succeeded, or to false if the user cancels.
export async function showFormDialog(title, fields, submitText, action) {
  const output = h("output");
  const onsubmit = createSubmitHandler(output, async (values) => {
    await action(values);
    dialog.close("submitted");
  });
  const cancelButton = renderButton("Cancel", () => dialog.close());
  const buttons = h("div.row", h("button.primary", submitText), cancelButton);
  const form = h("form.stack", { onsubmit }, h("h2", title), fields, buttons, output);
  const dialog = showDialog("", form);
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  return dialog.returnValue === "submitted";
}
