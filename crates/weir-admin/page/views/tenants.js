// Tenants' rates beside their shares, and one tenant's page.

import { renderRaiseButton, renderTenantValueButton } from "../actions.js";
import { renderBar } from "../charts.js";
import { renderOmittedCount, renderResource, renderSection, renderTable, renderTitle } from "../components.js";
import { tags } from "../dom.js";
import { formatByteRate, formatNumber } from "../format.js";
import { joinParts, renderName, renderTenantLink } from "../names.js";
import { buildLink } from "../route.js";
import { renderFlowTable } from "./clients.js";
import { renderFindingCards } from "./findings.js";
import { renderHistoryTable } from "./history.js";
import { LIMITS_HINT, renderLimitCards } from "./limits.js";
import { renderRuleTable, requestRules } from "./rules.js";
import { renderVerdicts } from "./verdicts.js";

const { a, div, span } = tags;

/** @param {Route["params"]} params */
export const selectTenant = ({ tenant = "" }) => ({ tenant });

/** @param {Tenant[]} tenants @param {boolean} canOperate */
export function renderTenantTable(tenants, canOperate) {
  /** @type {Column<Tenant>[]} */
  const columns = [
    {
      title: "Tenant",
      render: ({ name }) =>
        span({ class: name ? "primary" : "placeholder" }, renderTenantLink(name) || "Clients of no tenant"),
    },
    {
      title: "Produce",
      render: (tenant) => renderTenantRate(tenant.produce, "producer_byte_rate", canOperate && tenant.name),
    },
    {
      title: "Fetch",
      render: (tenant) => renderTenantRate(tenant.fetch, "consumer_byte_rate", canOperate && tenant.name),
    },
    { title: "Weight", type: "number", render: (tenant) => formatNumber(tenant.weight) },
    { title: "Clients", type: "number", render: (tenant) => formatNumber(tenant.clients) },
    {
      title: "Throttled",
      type: "number",
      render: ({ throttled_clients: count }) => span({ class: count > 0 && "accent danger" }, formatNumber(count)),
    },
  ];
  return renderTable(tenants, (tenant) => tenant.name, columns, "The config file defines no such tenant.");
}

/** @param {TenantRate} tenantRate @param {string} key @param {string | false} tenant Set if its ceiling can be raised */
function renderTenantRate({ rate, allowed, guarantee, ceiling, capacity }, key, tenant) {
  const maxRate = allowed ?? ceiling ?? capacity;
  const bounds = Object.entries({ guarantee, ceiling, capacity }).map(
    ([name, value]) => value !== null && `${name} ${formatByteRate(value)}`,
  );
  return div(
    { class: "meter" },
    div(
      div(formatByteRate(rate), maxRate !== null && ` of ${formatByteRate(maxRate)}`),
      maxRate !== null && renderBar("neutral", rate / maxRate),
      div({ class: "muted" }, maxRate === null ? "no limit" : joinParts(...bounds)),
    ),
    tenant && ceiling !== null && renderRaiseButton({ tenant }, { key, value: ceiling }),
  );
}

/** @param {Context} context */
export const renderTenants = ({ status, canOperate, params }) => [
  renderTitle("Tenants", "Each rate is shown against the tenant's current share"),
  renderResource(status, (data) =>
    data.tenants.length || params.search
      ? [renderTenantTable(data.tenants, canOperate), renderOmittedCount(data.more_tenants)]
      : div({ class: "empty" }, "The config file defines no tenants."),
  ),
];

/** @param {Context} context */
export function renderTenant({ params, status, canOperate }) {
  const { tenant } = selectTenant(params);
  const rules = requestRules({ search: tenant, limit: 1 });
  const { users = [], client_ids: clientIds = [] } = rules.data?.tenants?.find(({ name }) => name === tenant) ?? {};
  const members = [
    ...users.map((name) => ["user ", renderName(name)]),
    ...clientIds.map((name) => ["client.id ", renderName(name)]),
  ];
  const details = joinParts(...members, a({ href: buildLink("usage", { tenant, by: "client_id" }) }, "Usage"));
  return [
    renderTitle(["Tenant ", renderName(tenant)], details, canOperate && renderTenantValueButton(tenant)),
    renderResource(status, (data) => [
      renderVerdicts(data, status.isStale),
      renderSection("Share", undefined, renderTenantTable(data.tenants, canOperate)),
      data.findings.length > 0 &&
        renderSection(
          "Findings",
          undefined,
          renderFindingCards(data.findings, canOperate),
          renderOmittedCount(data.more_findings),
        ),
      renderSection(
        "Active limits",
        LIMITS_HINT,
        renderLimitCards(data.limits, canOperate),
        renderOmittedCount(data.more_limits),
      ),
      renderSection("Clients", undefined, renderFlowTable(data.clients), renderOmittedCount(data.more_clients)),
    ]),
    renderSection(
      "Values",
      undefined,
      renderResource(rules, ({ tenant_quotas: entries = [] }) =>
        renderRuleTable(
          entries.filter(({ quota }) => quota.tenant === tenant),
          canOperate,
          "No values are set.",
        ),
      ),
    ),
    renderSection("History", undefined, renderHistoryTable({ tenant })),
  ];
}
