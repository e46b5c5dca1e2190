import { MAX_PAGE_SIZE, fetchJson } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { renderButton } from "./forms.js";

const INITIAL_PAGE_SIZE = 25;

// Polls the newest items of the list at `subpath`, and displays them with `renderItems`, which may
// be async. The button "Older" raises the page size.
export function renderPagedList(view, subpath, query, renderItems) {
  const container = h("div");
  let limit = INITIAL_PAGE_SIZE;
  async function refreshList() {
    const { items, next } = await fetchJson(view.path + subpath, { ...query, limit });
    const content = await renderItems(items);
    const hasOlder = next != null && limit < MAX_PAGE_SIZE;
    patchChildren(container, content, hasOlder && h("p", renderButton("Older", loadOlder)));
  }
  function loadOlder() {
    limit = Math.min(4 * limit, MAX_PAGE_SIZE);
    return refreshList();
  }
  view.pollWithEvents(3000, refreshList);
  return container;
}
