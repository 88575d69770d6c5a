// Presentational elements that several views share.

import { getServerTime } from "./api.js";
import { getControlValue, tags } from "./dom.js";
import { formatDuration, formatNumber, formatTime } from "./format.js";
import { buildModifiedLink, getRoute, setParams } from "./route.js";

const { a, button, dd, div, dl, dt, h1, h2, label, option, p, section, select, span, time } = tags;
const { table, tbody, td, th, thead, tr } = tags;

/** @type {Record<State, Tone>} */
export const STATE_TONES = { ok: "ok", unknown: "unknown", warning: "warning", slowing: "danger" };
const STATE_TITLES = { ok: "Healthy", unknown: "Unknown", warning: "Warning", slowing: "Slowing clients" };
const DEFAULT_ROW_LIMIT = 50;
const MAX_ROW_LIMIT = 1000;

/** Returns the number of rows that the current view requests per list. */
export const getRowLimit = () =>
  Math.min(MAX_ROW_LIMIT, Math.max(1, Math.floor(Number(getRoute().params.limit) || DEFAULT_ROW_LIMIT)));

/** @param {Tone} tone @param {string} text */
export const renderBadge = (tone, text) => span({ class: `badge ${tone}` }, text);

/** @param {State} state @param {boolean} isStale */
export const renderStateBadge = (state, isStale) =>
  renderBadge(STATE_TONES[isStale ? "unknown" : state], STATE_TITLES[isStale ? "unknown" : state]);

/** @param {string} text @param {() => void} onclick @param {Attributes} [attributes] */
export const renderButton = (text, onclick, attributes) =>
  button({ type: "button", "data-key": text, onclick, ...attributes }, text);

/** @param {Tone} tone @param {Content} content @param {Content} [action] */
export const renderBanner = (tone, content, action) => div({ class: `banner ${tone}` }, div(content), action);

/** @param {string} text */
export const renderEmptyState = (text) =>
  p({ class: "empty" }, getRoute().params.search ? "Nothing matches the search." : text);

/** @param {Content} title @param {Content} [details] @param {...Content} buttons */
export const renderTitle = (title, details, ...buttons) =>
  div(
    { id: "title", class: "title" },
    div(h1({ tabindex: -1 }, title), details && p({ class: "muted" }, details)),
    div({ class: "buttons" }, buttons),
  );

/** @param {string} title @param {Content} hint @param {...Content} content */
export const renderSection = (title, hint, ...content) =>
  section(
    { id: title.toLowerCase().replaceAll(" ", "-") },
    div({ class: "heading" }, h2(title), hint && p({ class: "muted" }, hint)),
    content,
  );

/** @param {[string, Content][]} figures */
export const renderFigures = (figures) =>
  dl(
    { class: "figures card" },
    figures.map(([name, value]) => value && div(dt(name), dd(value))),
  );

/** Renders `timestamp` relative to now. @param {string} timestamp */
export function renderRelativeTime(timestamp) {
  const seconds = (Date.parse(timestamp) - getServerTime()) / 1000;
  return time(
    { datetime: timestamp, title: formatTime(timestamp) },
    seconds >= 1 ? `in ${formatDuration(seconds)}` : `${formatDuration(-seconds)} ago`,
  );
}

/**
 * A column without content in any row is omitted. `getKey` returns the values that identify a row across refreshes.
 * @template T
 * @param {T[]} rows @param {(row: T) => unknown} getKey @param {Column<T>[]} columns @param {string} emptyText
 */
export function renderTable(rows, getKey, columns, emptyText) {
  if (!rows.length) return renderEmptyState(emptyText);
  const filledColumns = columns
    .map((column) => ({ ...column, cells: rows.map(column.render) }))
    .filter(({ cells }) => [cells].flat(3).some(Boolean));
  const headers = filledColumns.map(({ title, type, hint }) => th({ scope: "col", class: type, title: hint }, title));
  const renderRow = (/** @type {T} */ row, /** @type {number} */ index) =>
    tr(
      { "data-key": JSON.stringify(getKey(row)) },
      filledColumns.map(({ title, type, cells }) => td({ "data-key": title, class: type }, cells[index])),
    );
  return div({ class: "table card" }, table(thead(tr(headers)), tbody(rows.map(renderRow))));
}

/** Renders `text` with a link to a longer list. @param {string} text @param {string} [link] */
export function renderMoreLink(text, link) {
  const nextLimit = Math.min(MAX_ROW_LIMIT, 4 * getRowLimit());
  const href = link ?? (nextLimit > getRowLimit() && buildModifiedLink({ limit: nextLimit }));
  return p({ class: "muted" }, `${text} `, href ? a({ href }, "Show more") : "Search to find one.");
}

/** @param {number | undefined} count @param {string} [link] */
export const renderOmittedCount = (count, link) =>
  !!count && renderMoreLink(`${formatNumber(count)} more not shown.`, link);

/**
 * Renders a resource's data, its error, or both.
 * @template T
 * @param {import("./resources.js").Resource<T>} resource @param {(data: T) => Content} render
 */
export function renderResource({ data, error, isStale, isSuperseded }, render) {
  const state = isStale ? "stale" : isSuperseded ? "superseded" : "";
  return div(
    { class: `resource ${state}` },
    // The shell reports a proxy that does not respond.
    error?.status !== undefined && renderBanner("danger", error.message),
    data === undefined ? !error?.status && p({ class: "empty" }, error ? "No data." : "Loading…") : render(data),
  );
}

/** `options` maps values to labels. @param {string} title @param {Attributes & {value: string}} attributes @param {Record<string, string>} options */
export function renderSelect(title, attributes, options) {
  const entries = Object.entries(
    Object.hasOwn(options, attributes.value) ? options : { ...options, [attributes.value]: attributes.value },
  );
  const renderOption = (/** @type {string[]} */ [value, text]) =>
    option({ "data-key": value, value, selected: value === attributes.value }, text);
  return label({ "data-key": title }, span(title), select(attributes, entries.map(renderOption)));
}

/**
 * Renders a select that sets the route's parameter `name`, or else those that `toParams` returns.
 * @param {string} title @param {string} name @param {string} value @param {Record<string, string>} options @param {(value: string) => Fields} [toParams]
 */
export const renderParamSelect = (title, name, value, options, toParams = (value) => ({ [name]: value })) =>
  renderSelect(
    title,
    { name, value, onchange: (/** @type {Event} */ event) => setParams(toParams(getControlValue(event))) },
    options,
  );
