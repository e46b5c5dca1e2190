// The access page, where an admin creates, confirms and revokes tokens.

import { callApi, postJson, session, showSignInDialog, watchSession } from "../api.js";
import { h, renderPanel, renderTable, setChildren } from "../dom.js";
import { formatDateTime } from "../format.js";
import {
  renderButton,
  renderForm,
  renderInput,
  renderSelect,
  runAction,
  showFormDialog,
} from "../forms.js";

const ROLES = [
  ["viewer", "Viewer: reads"],
  ["operator", "Operator: acknowledges and records work"],
  ["admin", "Admin: sets lines up and makes tokens"],
];

// It stays until the user hides it, leaves the page or signs out, since it is the only copy.
function renderNewToken({ name, token }) {
  const label = `The token of ${name}. Copy it now: it cannot be shown again`;
  const onfocus = (event) => event.target.select();
  const input = renderInput(label, { value: token, readOnly: true, onfocus });
  const row = h(
    "div.row.new-token",
    input,
    renderButton("I have copied it", () => row.remove()),
  );
  return row;
}

export function renderAccessPage(view) {
  const tokenList = h("output");
  const newTokens = h("div.stack");
  let creatorToken = null; // of the session in which `newTokens` were made
  const loadTokens = () =>
    runAction(tokenList, async () => {
      const { items } = await callApi("GET", "tokens");
      return renderTable(["Name", "Role", "Made", "State"], items.map(renderTokenRow));
    });
  async function confirmRevocation(name) {
    const warning = h("p", "Whoever uses it loses access at once. This cannot be undone.");
    const revokeToken = () => callApi("DELETE", `tokens/${encodeURIComponent(name)}`);
    if (await showFormDialog(`Revoke ${name}`, warning, "Revoke", revokeToken)) loadTokens();
  }
  const renderSuspension = (name) => [
    h("p", "Off since a restore. Confirm it only if it was not revoked after the backup."),
    renderButton("Confirm", async () => {
      await postJson(`tokens/${encodeURIComponent(name)}/confirm`);
      loadTokens();
    }),
  ];
  const renderTokenRow = ({ name, role, created_at, revoked_at, suspended_at }) => [
    name,
    role,
    created_at ? formatDateTime(created_at) : "at the first start",
    revoked_at
      ? `Revoked ${formatDateTime(revoked_at)}`
      : created_at && [
          suspended_at && renderSuspension(name),
          renderButton("Revoke", () => confirmRevocation(name)),
        ],
  ];
  async function createToken(values) {
    const created = await postJson("tokens", values);
    hideOthersTokens();
    // A double click gets the same response twice.
    const isShown = [...newTokens.querySelectorAll("input")].some(
      ({ value }) => value === created.token,
    );
    if (!isShown) newTokens.append(renderNewToken(created));
    nameInput.control.value = "";
    loadTokens();
  }
  function hideOthersTokens() {
    if (session.token !== creatorToken) setChildren(newTokens);
    creatorToken = session.token;
  }
  const nameInput = renderInput("Name", {
    name: "name",
    required: true,
    pattern: String.raw`[\p{L}\d_][\p{L}\d_.@\-]{0,63}`,
    title: "Up to 64 letters, digits and . @ - _, with no spaces",
  });
  const fields = [nameInput, renderSelect("Role", "role", ROLES)];
  const form = renderForm(fields, "Make the token", createToken);
  watchSession(view, (isSignedIn) => {
    if (isSignedIn) return loadTokens();
    setChildren(tokenList, renderButton("Sign in to see them", showSignInDialog));
  });
  // Not polled, since polling pauses while nobody is signed in.
  addEventListener("session", function onSessionChange() {
    hideOthersTokens();
    if (!newTokens.isConnected) removeEventListener("session", onSessionChange);
  });
  const creationPanel = renderPanel("A new token", form, newTokens);
  return [h("h1", "Access"), creationPanel, renderPanel("Tokens", tokenList)];
}
