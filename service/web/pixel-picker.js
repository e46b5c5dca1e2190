// Lets the user click one pixel of the live camera image.

import { h, setChildren } from "./dom.js";
import { renderButton } from "./forms.js";

const CANCELLED_MESSAGE = "Cancelled: nothing has changed.";

// Returns the prompt to put beside `camera`, and the function `pickPixel`.
export function createPixelPicker(view, camera) {
  const image = camera.querySelector("img");
  const prompt = h("div.row.pick-prompt", { hidden: true });
  let pending = null;

  // Resolves to { x, y } in pixels of the full frame. Rejects if the user cancels or starts another
  // pick, or as soon as `findProblem()` returns a message.
  async function pickPixel(instruction, findProblem = () => null) {
    pending?.cancelPick(CANCELLED_MESSAGE);
    const { promise, resolve, reject } = Promise.withResolvers();
    function endPick() {
      pending = image.onclick = prompt.onkeydown = null;
      prompt.hidden = true;
      camera.classList.remove("picking");
    }
    function cancelPick(message) {
      endPick();
      reject(new Error(message));
    }
    pending = { cancelPick, findProblem };
    image.onclick = ({ offsetX, offsetY }) => {
      const scale = view.line.image_size[0] / image.clientWidth;
      endPick();
      resolve({ x: offsetX * scale, y: offsetY * scale });
    };
    const cancelButton = renderButton("Cancel", () => cancelPick(CANCELLED_MESSAGE));
    prompt.onkeydown = ({ key }) => key === "Escape" && cancelButton.click();
    setChildren(prompt, h("b", instruction), cancelButton).hidden = false;
    camera.classList.add("picking");
    cancelButton.focus({ preventScroll: true });
    prompt.parentElement.scrollIntoView({ block: "center" });
    return promise;
  }

  view.pollEvery(250, () => {
    const problem = pending?.findProblem();
    if (problem) pending.cancelPick(problem);
  });
  return [prompt, pickPixel];
}
