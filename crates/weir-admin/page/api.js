// Requests to the admin port, and the token. The token is kept per tab, and never appears in a URL.

import { formatQuery } from "./route.js";

const TOKEN_KEY = "token";
/** Usage reports and changes can wait for the fleet's store. */
const REQUEST_TIMEOUT_MS = 30_000;

/** Dispatches `change` when the token is set, removed or rejected. */
export const tokenEvents = new EventTarget();
export let isTokenRejected = false;
/** The server's clock minus the browser's, so that a countdown does not depend on the browser's clock. */
let clockOffsetMs = 0;

export class ApiError extends Error {
  /** @param {string} message @param {number} [status] Undefined if there was no response. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const getServerTime = () => Date.now() + clockOffsetMs;
export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** @param {?string} token @param {boolean} [isRejection] */
export function setToken(token, isRejection = false) {
  // The Authorization header accepts only printable ASCII.
  if (token === null) sessionStorage.removeItem(TOKEN_KEY);
  else sessionStorage.setItem(TOKEN_KEY, token.trim().replace(/[^ -~]/g, "?"));
  isTokenRejected = isRejection;
  tokenEvents.dispatchEvent(new Event("change"));
}

/**
 * Sends a POST if `body` is set, and otherwise a GET. Throws an `ApiError` unless the status is 2xx.
 * @param {string} path @param {{params?: Params, body?: object, timeoutMs?: number}} options
 */
export async function sendRequest(path, { params = {}, body, timeoutMs = REQUEST_TIMEOUT_MS }) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const response = await fetch(`v1/${path}${formatQuery(params)}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(timeoutMs),
  }).catch(() => Promise.reject(new ApiError("weir is not responding.")));

  // The Date header has a resolution of one second.
  const offsetMs = Date.parse(response.headers.get("Date") ?? "") - Date.now();
  if (Math.abs(offsetMs - clockOffsetMs) > 2000) clockOffsetMs = offsetMs;
  if (response.status === 401 && token === sessionStorage.getItem(TOKEN_KEY)) setToken(null, true);
  if (response.ok) return response;
  // weir's errors are plain text. Any other type comes from a load balancer.
  const isPlainText = response.headers.get("Content-Type")?.startsWith("text/plain");
  throw new ApiError(
    (isPlainText && (await response.text()).trim()) || `The request failed with HTTP status ${response.status}.`,
    response.status,
  );
}
