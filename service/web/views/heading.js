// The heading of a line's pages, with the line's current state.

import { getLineHref } from "../api.js";
import { h, patchChildren, renderAnchor } from "../dom.js";
import { renderAdvice, renderLineBadges, renderStateReason } from "../status.js";

export const renderTitle = ({ id }, title) =>
  h("h1", title ? [renderAnchor(getLineHref(id), id), ` · ${title}`] : id);

// `title` is omitted on the line's main page. With `withAdvice`, the next action follows.
export function renderHeading(view, title, { withAdvice = false } = {}) {
  const container = h("div.stack.heading");
  function updateHeading() {
    const { line } = view;
    patchChildren(
      container,
      h("div.title", renderTitle(line, title), renderLineBadges(line)),
      withAdvice ? renderAdvice(line, { withLinks: true }) : renderStateReason(line),
    );
  }
  updateHeading();
  view.pollEvery(250, updateHeading);
  return container;
}
