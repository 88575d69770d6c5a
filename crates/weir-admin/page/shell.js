// The login form, and what surrounds every view: navigation, search, notices and the state of the connection.

import { renderResumeButton } from "./actions.js";
import { isTokenRejected, setToken } from "./api.js";
import { STATE_TONES, getRowLimit, renderBadge, renderBanner, renderButton } from "./components.js";
import { getControlValue, readFields, tags } from "./dom.js";
import { formatDuration } from "./format.js";
import { renderName } from "./names.js";
import { requestResource } from "./resources.js";
import { buildLink, buildModifiedLink, getRoute, setParams } from "./route.js";
import { renderBrokers } from "./views/brokers.js";
import { renderClient, selectClient } from "./views/client.js";
import { renderClients } from "./views/clients.js";
import { renderFindings } from "./views/findings.js";
import { renderHistory } from "./views/history.js";
import { renderLimits } from "./views/limits.js";
import { renderOverview } from "./views/overview.js";
import { renderProxies } from "./views/proxies.js";
import { renderRuleOrigin, requestRules } from "./views/rules.js";
import { renderTenant, renderTenants, selectTenant } from "./views/tenants.js";
import { renderUsage } from "./views/usage.js";

const { a, button, code, div, form, header, input, label, main, nav, p, span, strong } = tags;

const STATUS_POLL_INTERVAL_MS = 1000;
const CALLER_POLL_INTERVAL_MS = 30_000;

/**
 * @typedef {object} View
 * @property {string} title
 * @property {(context: Context) => Content} render
 * @property {string} [parent] The navigation entry of a view that has none
 * @property {(params: Route["params"]) => Params} [select] Returns the parameters that restrict the view's status
 * @property {boolean} [ignoresSearch]
 * @property {boolean} [ignoresProxy]
 * @property {boolean} [isHiddenFromTenants]
 */

/** @type {Map<string, View>} */
const VIEWS = new Map([
  ["overview", { title: "Overview", render: renderOverview }],
  ["clients", { title: "Clients", render: renderClients }],
  ["client", { title: "Client", render: renderClient, parent: "clients", select: selectClient, ignoresSearch: true }],
  ["limits", { title: "Limits", render: renderLimits }],
  ["tenants", { title: "Tenants", render: renderTenants, isHiddenFromTenants: true }],
  ["tenant", { title: "Tenant", render: renderTenant, parent: "tenants", select: selectTenant, ignoresSearch: true }],
  ["findings", { title: "Findings", render: renderFindings }],
  ["proxies", { title: "Proxies", render: renderProxies, ignoresProxy: true, isHiddenFromTenants: true }],
  ["brokers", { title: "Brokers", render: renderBrokers, ignoresSearch: true }],
  ["usage", { title: "Usage", render: renderUsage, ignoresSearch: true, ignoresProxy: true }],
  ["history", { title: "History", render: renderHistory, ignoresProxy: true }],
]);
/** @type {View} */
const MISSING_VIEW = {
  title: "Not found",
  render: () => renderBanner("warning", "This link names no view of the console."),
  ignoresSearch: true,
};

export function renderLogin() {
  document.title = "Sign in · weir";
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    setToken(readFields(/** @type {HTMLFormElement} */ (event.target)).token);
  };
  return form(
    { id: "login", class: "card", onsubmit },
    div({ class: "brand" }, "weir"),
    isTokenRejected && div({ role: "alert" }, renderBanner("danger", "The token is invalid, expired or revoked.")),
    label(span("Token"), input({ id: "token", name: "token", type: "password", autocomplete: "off", required: true })),
    button({ class: "submit" }, "Sign in"),
    p(
      { class: "muted" },
      "Use a token from ",
      code("weir token create"),
      ", the value of ",
      code("WEIR_ADMIN_TOKEN"),
      ", or the file ",
      code("admin-token"),
      " in the proxy's state directory.",
    ),
  );
}

export function renderShell() {
  const { view: viewName, params } = getRoute();
  const view = VIEWS.get(viewName) ?? MISSING_VIEW;
  const [search, proxy] = [
    view.ignoresSearch ? undefined : params.search,
    view.ignoresProxy ? undefined : params.proxy,
  ];
  const caller = requestResource("whoami", {}, CALLER_POLL_INTERVAL_MS).data;
  const status = requestResource(
    "status",
    { ...view.select?.(params), proxy, search, limit: getRowLimit() },
    STATUS_POLL_INTERVAL_MS,
  );
  const context = caller && {
    params: { ...params, search, proxy },
    caller,
    status,
    canOperate: caller.role !== "viewer" && caller.tenant === null,
  };
  document.title = `${status.isStale ? "Stale · " : ""}${view.title} · weir`;
  return div(
    { class: status.isStale ? "shell stale" : "shell" },
    renderButton("Skip to content", () => document.querySelector("h1")?.focus(), { class: "skip" }),
    renderSidebar(view.parent ?? viewName, caller),
    header(
      div(
        { class: "toolbar" },
        renderSearchField(view, search),
        renderScope(status.data, proxy),
        renderConnectionState(status),
      ),
      div({ id: "stale", role: "alert" }, status.isStale && renderStaleWarning(status)),
    ),
    main(
      { "data-key": viewName },
      context
        ? [div({ id: "notices", class: "banners" }, renderNotices(context)), view.render(context)]
        : p({ class: "empty" }, "Loading…"),
    ),
  );
}

/** @param {string} currentName @param {Caller | undefined} caller */
function renderSidebar(currentName, caller) {
  const { search } = getRoute().params;
  const entries = [...VIEWS].filter(
    ([, view]) => caller && !view.parent && !(view.isHiddenFromTenants && caller.tenant !== null),
  );
  const links = entries.map(([name, { title, ignoresSearch }]) =>
    a(
      {
        "data-key": name,
        href: buildLink(name, ignoresSearch ? {} : { search }),
        "aria-current": name === currentName && "page",
      },
      title,
    ),
  );
  const identity =
    caller &&
    div(
      renderName(caller.name),
      div({ class: "muted" }, caller.tenant === null ? `${caller.role} role` : ["tenant ", renderName(caller.tenant)]),
    );
  return div(
    { class: "sidebar" },
    div(
      a({ class: "brand", href: "#/" }, "weir"),
      nav({ "aria-label": "Views" }, links),
      div(
        { class: "account" },
        identity,
        renderButton("Sign out", () => setToken(null)),
      ),
    ),
  );
}

/** In a view that ignores the search, typing opens the overview. @param {View} view @param {string | undefined} search */
function renderSearchField(view, search) {
  const oninput = (/** @type {Event} */ event) =>
    view.ignoresSearch
      ? location.assign(buildLink("overview", { search: getControlValue(event) }))
      : setParams({ search: getControlValue(event) });
  return input({
    id: "search",
    type: "search",
    value: search ?? "",
    oninput,
    placeholder: "Search clients, tenants, topics, rules",
    "aria-label": "Search",
    "aria-keyshortcuts": "/",
    autocomplete: "off",
  });
}

/** @param {Status | undefined} status @param {string | undefined} proxy */
function renderScope(status, proxy) {
  if (proxy === undefined)
    return p(
      { id: "scope", class: "muted" },
      status?.proxies != null && (status.is_fleet ? "Whole fleet" : "This proxy only"),
    );
  return p(
    { id: "scope" },
    "Only proxy ",
    strong(renderName(status?.members[0]?.name ?? proxy)),
    " · ",
    a({ href: buildModifiedLink({ proxy: undefined }) }, "Show the fleet"),
  );
}

/** @param {Context["status"]} status */
const renderConnectionState = ({ data, isStale }) =>
  div(
    { id: "connection" },
    isStale
      ? renderBadge("unknown", "Stale")
      : data
        ? renderBadge("neutral", "Live")
        : renderBadge("unknown", "Loading"),
  );

/** The age is hidden from screen readers, which would announce each change of an alert. @param {Context["status"]} status */
function renderStaleWarning({ data, error, updatedAt }) {
  const age =
    data && span({ "aria-hidden": "true" }, ` The data is ${formatDuration((Date.now() - updatedAt) / 1000)} old.`);
  return renderBanner("danger", [
    strong(error?.status ? "The status is unavailable." : "weir is not responding."),
    age,
  ]);
}

/** @param {Context} context */
function renderNotices({ status, canOperate }) {
  const renderSuspension = (/** @type {string} */ text) => {
    const entry = requestRules({ search: "suspended", limit: 100 }).data?.quotas.find(
      ({ quota, in_force }) => quota.key === "suspended" && in_force,
    );
    return renderBanner(
      "suspended",
      [strong(text), " No limit or block is enforced.", entry && renderRuleOrigin(entry)],
      canOperate && renderResumeButton(),
    );
  };
  return status.data?.notices.map(({ state, text, is_suspension }) =>
    is_suspension ? renderSuspension(text) : renderBanner(STATE_TONES[state], text),
  );
}
