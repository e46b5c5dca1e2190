// Client of the public REST API. The token is stored for this tab only, and sent only in a header.

import { h } from "./dom.js";
import { createValidationError } from "./field-errors.js";
import { formatSentence } from "./format.js";
import { renderButton, renderInput, showFormDialog } from "./forms.js";

export const MAX_PAGE_SIZE = 5000; // the API's maximum for the parameter `limit`
export const MAX_FILE_NAME_LENGTH = 255;
const READ_TIMEOUT_MS = 10_000;
const WRITE_TIMEOUT_MS = 250_000;
const DOWNLOAD_TIMEOUT_MS = 2_500_000;
const DOWNLOAD_URL_LIFETIME_MS = 250_000;
const DOUBLE_CLICK_MS = 1500;
const SIGN_IN_RETRY_MS = 1000;
const SESSION_POLL_MS = 500;

const NO_RESPONSE_MESSAGE = "The service does not answer.";
const OTHER_TOKEN_HINT = "Sign in with another token, and nothing that you typed is lost.";
const TOKEN_REVOKED_MESSAGE = `Your token is no longer valid. ${OTHER_TOKEN_HINT}`;

export const session = {
  token: sessionStorage.getItem("token"),
  name: sessionStorage.getItem("name"),
  isRevoked: false, // the service, not the user, has ended the session
};

// Returns the API path of a line.
export const getLinePath = (id) => `lines/${encodeURIComponent(id)}`;
// Returns the URL fragment of one of a line's pages.
export const getLineHref = (id, subpath = "") => `#/${getLinePath(id)}${subpath}`;
export const getLinkHref = (lineId, linkIndex) => getLineHref(lineId, `/links/${linkIndex}`);

// For a response that grows with the chain, returns a poll interval of at least 1 ms per link.
export const scalePollInterval = (intervalMs, line) => Math.max(intervalMs, line.identity.links);

// An array in `query` repeats its parameter, and null or undefined omits it.
function buildUrl(path, query = {}) {
  const url = new URL(`../api/v1/${path}`, location.href);
  for (const [name, values] of Object.entries(query))
    for (const value of [values].flat()) if (value != null) url.searchParams.append(name, value);
  return url;
}

// Returns the error for a response's JSON body. Invalid settings come with a list of `errors`.
function createResponseError(status, { detail, errors }) {
  const details = Array.isArray(detail) ? detail : errors;
  return Object.assign(details ? createValidationError(details) : new Error(detail), { status });
}

// Resolves to { blob, headers } of a successful response, where `blob` is null without content.
// The error for any other response has its HTTP `status`.
async function sendRequest(method, path, options) {
  const { query, token = session.token, timeoutMs, idempotencyKey } = options;
  let { body } = options;
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (idempotencyKey) headers["Idempotency-Key"] = idempotencyKey;
  if (body && !(body instanceof Blob)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const defaultTimeoutMs = method === "GET" ? READ_TIMEOUT_MS : WRITE_TIMEOUT_MS;
  const signal = AbortSignal.timeout(timeoutMs ?? defaultTimeoutMs);
  const url = buildUrl(path, query);
  const throwNoResponse = () => {
    throw new Error(NO_RESPONSE_MESSAGE);
  };
  const response = await fetch(url, { method, headers, body, signal }).catch(throwNoResponse);
  // The timeout and a lost connection can also interrupt the body.
  const readBody = () => (response.status === 204 ? null : response.blob().catch(throwNoResponse));
  if (response.ok) return { blob: await readBody(), headers: response.headers };
  const problem = await response.json().catch(() => ({ detail: response.statusText }));
  throw createResponseError(response.status, problem);
}

const parseJson = async ({ blob }) => blob && JSON.parse(await blob.text());

export const fetchJson = async (path, query, timeoutMs) =>
  parseJson(await sendRequest("GET", path, { query, timeoutMs }));

export const fetchItems = async (path, query) => (await fetchJson(path, query)).items;

// Resolves to { blob, capturedAt }, or to {} if there is no image.
export async function fetchImage(path, query) {
  const { blob, headers } = await sendRequest("GET", path, { query });
  return blob ? { blob, capturedAt: headers.get("Last-Modified") } : {};
}

async function requireSession() {
  if (!session.token && !(await showSignInDialog())) throw new Error("Sign in to do this.");
}

// Resolves once the request that failed with `error` can be sent with another token, or else
// rethrows `error`.
async function replaceToken(method, error) {
  if (error.status === 401) return endRevokedSession();
  if (error.status !== 403 || method === "GET") throw error;
  const message = `${formatSentence(error.message)} ${OTHER_TOKEN_HINT}`;
  if (!(await showSignInDialog(message))) throw error;
}

// A repeated write reuses the idempotency key if the previous one failed or has only just
// succeeded, so that the server applies a retry or a double click once.
let lastWrite = {};
function registerWrite(method, path, { query, body }) {
  const signature = JSON.stringify([method, path, query, body]);
  const isRecent = performance.now() < lastWrite.expiresAtMs;
  const isRepeat = isRecent && signature === lastWrite.signature && !(body instanceof Blob);
  const key = isRepeat ? lastWrite.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  lastWrite = { signature, key, expiresAtMs: Infinity };
  return lastWrite;
}

// Calls a route that needs a token, with the options { query, body }. Without a token that is valid
// and has the role, the sign-in dialog opens over any open form, and the request is sent afterwards.
export async function callApi(method, path, options = {}) {
  await requireSession();
  const isRead = method === "GET" || path.endsWith("/preview");
  const write = isRead ? {} : registerWrite(method, path, options);
  try {
    const response = await sendRequest(method, path, { ...options, idempotencyKey: write.key });
    write.expiresAtMs = performance.now() + DOUBLE_CLICK_MS;
    return parseJson(response);
  } catch (error) {
    await replaceToken(method, error);
    return callApi(method, path, options);
  }
}

export const postJson = (path, body) => callApi("POST", path, { body });

// Resolves to the text of the response, and calls onProgress("Sending", fraction) and then
// onResponse(text so far). It uses XMLHttpRequest because fetch does not report an upload's progress.
export async function uploadFile(path, file, query, onProgress, onResponse) {
  await requireSession();
  const request = new XMLHttpRequest();
  request.open("POST", buildUrl(path, query));
  request.setRequestHeader("Authorization", `Bearer ${session.token}`);
  request.upload.onprogress = ({ loaded, total }) => onProgress("Sending", loaded / (total || 1));
  request.onprogress = () => request.status === 200 && onResponse?.(request.responseText);
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.send(file);
  });
  if (request.status === 0) throw new Error(NO_RESPONSE_MESSAGE);
  if (request.status < 400) return request.responseText;
  await replaceToken("POST", createResponseError(request.status, JSON.parse(request.responseText)));
  return uploadFile(path, file, query, onProgress, onResponse);
}

// Resolves to the last object of the NDJSON response, and calls onProgress(stage, fraction) until then.
export async function surveyVideo(file, query, onProgress) {
  const parseLastLine = (text) => JSON.parse(text.split("\n").at(-2) ?? "{}");
  const onResponse = (text) => onProgress("Measuring", parseLastLine(text).progress ?? 0);
  const result = parseLastLine(await uploadFile("survey", file, query, onProgress, onResponse));
  if (!result.survey) throw new Error(result.problem ?? NO_RESPONSE_MESSAGE);
  return result;
}

export function saveBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
}

export async function downloadFile(path, fileName, options = { timeoutMs: DOWNLOAD_TIMEOUT_MS }) {
  const { blob } = await sendRequest("GET", path, options);
  saveBlob(blob, fileName);
}

export const renderCsvButton = (text, path, fileName, limit) =>
  renderButton(text, () => downloadFile(path, fileName, { query: { limit, format: "csv" } }));

export function setSession(token, name, isRevoked = false) {
  Object.assign(session, { token, name, isRevoked });
  sessionStorage.clear();
  if (token) Object.entries({ token, name }).forEach((entry) => sessionStorage.setItem(...entry));
  dispatchEvent(new Event("session"));
}

// Runs `task(isSignedIn)` when the page opens, and again whenever its user changes. A task that fails
// is retried.
export function watchSession(view, task) {
  let handledToken;
  view.pollEvery(SESSION_POLL_MS, async () => {
    const { token } = session;
    if (token === handledToken) return;
    await task(token != null);
    handledToken = token;
  });
}

export const endRevokedSession = () => setSession(null, null, true);

async function submitToken(values) {
  // Mail clients and word processors add quotation marks and invisible characters around a token.
  const token = values.token.replace(/^[\s\p{Cf}\p{QMark}]+|[\s\p{Cf}\p{QMark}]+$/gu, "");
  if (!/^[ -~]+$/.test(token))
    throw new Error("This has a character that no token has. Copy the token again.");
  const principal = await parseJson(await sendRequest("GET", "me", { token }));
  setSession(token, principal.name);
}

// Signs in with the token of a URL that ends in #token=TOKEN, and removes it from the address bar.
// A browser does not send the fragment, so the token appears in no server's or proxy's log.
export async function signInFromUrl() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (!token) return;
  history.replaceState(null, "", "#/");
  while (true) {
    try {
      return await submitToken({ token: decodeURIComponent(token) });
    } catch (error) {
      if (error.message !== NO_RESPONSE_MESSAGE) return endRevokedSession();
      await new Promise((resolve) => setTimeout(resolve, SIGN_IN_RETRY_MS));
    }
  }
}

export function showSignInDialog(message = session.isRevoked && TOKEN_REVOKED_MESSAGE) {
  const input = renderInput("Token", { name: "token", type: "password", required: true });
  return showFormDialog("Sign in", [message && h("p", message), input], "Sign in", submitToken);
}
