// Printable QR labels: #/labels for every chain without a camera, or #/labels/ID for one.

import { fetchImage, fetchItems } from "../api.js";
import { h, setImageBlob } from "../dom.js";
import { renderPrintButton, runAction } from "../forms.js";
import { formatSize } from "../register.js";

const LOOPBACK_WARNING =
  "▲ A phone cannot reach this address. Serve with --host, and open this page by the computer's name, or set http.url in the plant file.";

async function renderLabel(chain) {
  const image = h("img", { alt: `QR code of ${chain.asset}` });
  const { blob } = await fetchImage(`chains/${chain.id}/label.svg`);
  setImageBlob(image, blob);
  const svg = new DOMParser().parseFromString(await blob.text(), "image/svg+xml");
  const { hostname } = new URL(svg.querySelector("title").textContent);
  const caption = h(
    "figcaption",
    h("b", chain.asset),
    [chain.name, formatSize(chain)].filter(Boolean).join(" · "),
  );
  const element = h("figure", image, caption, h("small", "Scan to upload a survey"));
  return { element, isLoopback: /^(localhost|127\.|\[::1\])/.test(hostname) };
}

export function renderLabelsPage() {
  const id = Number(location.hash.split("/")[2]);
  const output = h("output");
  runAction(output, async () => {
    const chains = (await fetchItems("chains"))
      .filter((chain) => (id ? chain.id === id : !chain.line))
      .sort((a, b) => a.asset.localeCompare(b.asset, undefined, { numeric: true }));
    const labels = [];
    for (const chain of chains) labels.push(await renderLabel(chain));
    return [
      labels[0]?.isLoopback && h("p.banner.warning.screen-only", LOOPBACK_WARNING),
      labels.length
        ? h(
            "div.labels",
            labels.map(({ element }) => element),
          )
        : "There is no chain to label.",
    ];
  });
  return [h("div.title.screen-only", h("h1", "QR labels"), renderPrintButton("primary")), output];
}
