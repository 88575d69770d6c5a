// Polls the API. A view requests its resources while it renders, and those that the last render requested are polled.

import { sendRequest } from "./api.js";
import { formatQuery } from "./route.js";

/** @import { ApiError } from "./api.js" */

/** A resource is stale if no response has arrived for its polling interval plus this time. */
const GRACE_PERIOD_MS = 2500;

/** Dispatches `change` when a request completes. */
export const resourceEvents = new EventTarget();

/** @template T */
export class Resource {
  /** The last successful response. @type {T | undefined} */
  data;
  /** The last request's error. @type {ApiError | undefined} */
  error;
  /** The time of the last successful response, or else of the first request. */
  updatedAt = Date.now();
  /** The parameters that the view requests. @type {Params} */
  params = {};
  #dataQuery = "";
  #lastRequest = { query: "", sentAt: 0 };
  #isLoading = false;
  #path;
  #intervalMs;

  /** @param {string} path @param {number} intervalMs */
  constructor(path, intervalMs) {
    this.#path = path;
    this.#intervalMs = intervalMs;
  }

  get isStale() {
    return this.error !== undefined || Date.now() - this.updatedAt > this.#intervalMs + GRACE_PERIOD_MS;
  }

  /** Whether `data` is the response to a previous search. */
  get isSuperseded() {
    return this.#dataQuery !== formatQuery(this.params);
  }

  invalidateData() {
    this.#lastRequest.sentAt = 0;
  }

  /** Sends a request if one is due and none is in flight. */
  async pollResource() {
    const query = formatQuery(this.params);
    const isDue =
      query !== this.#lastRequest.query || Math.abs(Date.now() - this.#lastRequest.sentAt) >= this.#intervalMs;
    if (this.#isLoading || !isDue) return;
    [this.#isLoading, this.#lastRequest] = [true, { query, sentAt: Date.now() }];
    try {
      this.data = await (
        await sendRequest(this.#path, { params: this.params, timeoutMs: 10_000 + this.#intervalMs })
      ).json();
      [this.error, this.updatedAt, this.#dataQuery] = [undefined, Date.now(), query];
    } catch (error) {
      this.error = /** @type {ApiError} */ (error);
    }
    this.#isLoading = false;
    resourceEvents.dispatchEvent(new Event("change"));
  }
}

/** @type {Map<string, Resource<any>>} */
const resources = new Map();
/** @type {Set<string>} */
const requestedKeys = new Set();

/**
 * Returns the resource at `/v1/{path}`. If only `search` or `limit` changes, it keeps its data until the next response.
 * @template {keyof Responses} P
 * @param {P} path @param {Params} params @param {number} intervalMs @returns {Resource<Responses[P]>}
 */
export function requestResource(path, params, intervalMs) {
  const key = path + formatQuery({ ...params, search: undefined, limit: undefined });
  const resource = resources.get(key) ?? new Resource(path, intervalMs);
  resources.set(key, resource);
  requestedKeys.add(key);
  resource.params = params;
  return resource;
}

/** Calls `render`, and drops the resources that it did not request. @param {() => void} render */
export function trackResources(render) {
  requestedKeys.clear();
  render();
  for (const key of resources.keys()) if (!requestedKeys.has(key)) resources.delete(key);
}

export const pollResources = () => resources.forEach((resource) => resource.pollResource());
export const invalidateResources = () => resources.forEach((resource) => resource.invalidateData());
export const clearResources = () => resources.clear();
