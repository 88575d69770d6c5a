// Starts the console: renders it whenever the route, the token or the data changes, and polls while the tab is visible.

import { hasToken, tokenEvents } from "./api.js";
import { closeDialogAndToast } from "./dialog.js";
import { getElement, patchChildren } from "./dom.js";
import { clearResources, pollResources, resourceEvents, trackResources } from "./resources.js";
import { renderLogin, renderShell } from "./shell.js";

const POLL_CHECK_INTERVAL_MS = 200;
/** Countdowns and the stale warning advance without a response. */
const MAX_RENDER_INTERVAL_MS = 1100;
/** A table of 1,000 rows can take over a second to render, and would otherwise leave no time for input. */
const MIN_IDLE_TO_RENDER_TIME_RATIO = 3;

let renderTimer = 0;
/** The earliest `performance.now()` at which new data is rendered. */
let idleUntil = 0;

function renderApp() {
  clearTimeout(renderTimer);
  if (document.hidden) return;
  renderTimer = setTimeout(refreshApp, MAX_RENDER_INTERVAL_MS);
  const startedAt = performance.now();
  trackResources(() => patchChildren(getElement("app"), hasToken() ? renderShell() : renderLogin()));
  pollResources();
  // Forces the layout, so that its time counts.
  document.body.getBoundingClientRect();
  idleUntil = performance.now() + MIN_IDLE_TO_RENDER_TIME_RATIO * (performance.now() - startedAt);
}

/** Renders a change that the user did not cause. */
function refreshApp() {
  clearTimeout(renderTimer);
  if (performance.now() >= idleUntil) renderApp();
  else renderTimer = setTimeout(renderApp, idleUntil - performance.now());
}

/** Moves the focus to the view's heading if the focused element has been removed, as after a link or an action. */
function restoreFocus() {
  if (document.activeElement === document.body)
    document.querySelector(hasToken() ? "h1" : "input")?.focus({ preventScroll: true });
}

tokenEvents.addEventListener("change", () => {
  clearResources();
  closeDialogAndToast();
  renderApp();
  restoreFocus();
});
resourceEvents.addEventListener("change", refreshApp);
document.addEventListener("visibilitychange", renderApp);
addEventListener("hashchange", ({ oldURL, newURL }) => {
  renderApp();
  restoreFocus();
  if (new URL(oldURL).hash.split("?")[0] === new URL(newURL).hash.split("?")[0]) return;
  closeDialogAndToast();
  scrollTo(0, 0);
});
addEventListener("keydown", (event) => {
  const isEditing = event.target instanceof Element && event.target.closest("input, select, dialog");
  if (event.key !== "/" || isEditing || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  document.getElementById("search")?.focus();
});
setInterval(() => document.hidden || pollResources(), POLL_CHECK_INTERVAL_MS);
renderApp();
restoreFocus();
