// The live camera image, with an overlay whenever the frame is stale or cannot be measured.

import { fetchImage } from "./api.js";
import { h, patchChildren, setImageBlob } from "./dom.js";
import { toSentenceCase } from "./format.js";

const MAX_IMAGE_PX = 1300;
const STALE_AFTER_MS = 3000;

// `getQuery` returns more parameters for frame.jpg. With `isAiming`, only a stale frame is overlaid.
export function renderCamera(view, { getQuery = () => ({}), isAiming = false }) {
  const image = h("img", { alt: "The camera's newest frame", hidden: true });
  const overlay = h("div.overlay", "Waiting for the camera");
  let frameCount = -1;
  let updatedAtMs = 0;
  view.pollEvery(400, async () => {
    const { frames } = view.line.worker;
    if (frames === frameCount) return;
    const query = { max_px: MAX_IMAGE_PX, ...getQuery() };
    const { blob } = await fetchImage(`${view.path}/frame.jpg`, query);
    if (!blob) return;
    setImageBlob(image, blob);
    frameCount = frames;
    updatedAtMs = performance.now();
  });
  view.pollEvery(250, () => {
    const { sight, fault } = view.line;
    const isStale = performance.now() - updatedAtMs > STALE_AFTER_MS;
    const reason = h("p", toSentenceCase(fault ?? sight ?? ""));
    overlay.hidden = !isStale && (!sight || isAiming);
    patchChildren(overlay, isStale ? "✕ No live picture" : "✕ Not measuring", reason);
  });
  return h("div.camera", image, overlay);
}
