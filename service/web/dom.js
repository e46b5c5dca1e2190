// DOM builders. Strings only ever become text nodes, so user input is never parsed as markup.

// Hyperscript: h("tag.class1.class2", optionalProperties, ...children).
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { style, ...properties } = children[0]?.constructor === Object ? children.shift() : {};
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  Object.assign(element.style, style);
  return setChildren(element, children);
}

// Flattens nested arrays and drops falsy children except 0, which allows `condition && child`.
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// morphdom copies attributes only, and the content security policy forbids the style attribute.
function copyProperties(target, source) {
  target.onclick = source.onclick;
  if (target.style.cssText !== source.style.cssText) target.style.cssText = source.style.cssText;
}

// Updates the DOM in place, which preserves focus, scroll position and a click in progress.
// `children` must be new, stateless elements. One with a `key` keeps its identity when it moves.
export function patchChildren(element, ...children) {
  const focused = document.activeElement;
  morphdom(element, h("div", children), {
    childrenOnly: true,
    getNodeKey: (node) => node.key && `${node.tagName} ${node.key}`,
    onBeforeElUpdated: copyProperties,
  });
  if (focused !== document.activeElement && element.contains(focused))
    focused.focus({ preventScroll: true });
}

export function setImageBlob(image, blob) {
  const previousUrl = image.src;
  image.hidden = !blob;
  if (blob) image.src = URL.createObjectURL(blob);
  if (blob && previousUrl) URL.revokeObjectURL(previousUrl);
}

export const renderPanel = (title, ...children) =>
  h("section.panel", title && h("h2", title), children);

export const renderAnchor = (href, ...children) => h("a", { href }, children);

// `metrics` are [label, value, optional note].
export function renderMetrics(...metrics) {
  const renderMetric = ([label, value, note]) =>
    h("div", h("dt", label), h("dd", value, note && h("small", note)));
  return h("dl.metrics", metrics.map(renderMetric));
}

// A row is an array of cells, or { key, cells }. The phone layout shows `data-label` in each cell.
export function renderTable(columns, rows, emptyText) {
  if (!rows.length) return emptyText && h("p.muted", emptyText);
  const renderCell = (content, index) => {
    const cell = h("td", content);
    cell.dataset.label = columns[index];
    return cell;
  };
  const renderRow = (row) =>
    h("tr", { key: row.key?.toString() }, (row.cells ?? row).map(renderCell));
  const headerCells = columns.map((column) => h("th", column));
  return h("table", h("thead", h("tr", headerCells)), h("tbody", rows.map(renderRow)));
}
