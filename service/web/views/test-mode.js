// The buttons that start and end the test mode, which forces the PLC's bits.

import { callApi, postJson } from "../api.js";
import { h, patchChildren } from "../dom.js";
import { renderActionButton, renderButton, renderNumberInput, showFormDialog } from "../forms.js";

export function renderTestMode(view) {
  const path = `${view.path}/test`;
  const controls = h("div.row");
  const output = h("output");
  function confirmTest() {
    const fields = [
      h("p", "An interlocked line will stop, and a paint sprayer will spray."),
      renderNumberInput("Seconds for each bit", "step_s", { value: 4 }),
    ];
    const startTest = (values) => postJson(path, values);
    return showFormDialog("Force each bit in turn", fields, "Start", startTest);
  }
  const stopTest = async () => void (await callApi("DELETE", path));
  view.pollEvery(250, () => {
    const button =
      view.line.test == null
        ? renderButton("Test the PLC's bits", confirmTest)
        : renderActionButton("End the test mode", output, stopTest);
    patchChildren(controls, button);
  });
  return [controls, output];
}
