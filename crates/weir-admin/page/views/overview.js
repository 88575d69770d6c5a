// The first screen: what is slowing clients, the totals, and the head of each list.

import { renderSuspendButton } from "../actions.js";
import { renderFigures, renderOmittedCount, renderResource, renderSection, renderTitle } from "../components.js";
import { formatByteRate, formatNumber } from "../format.js";
import { buildLink } from "../route.js";
import { renderFlowTable } from "./clients.js";
import { renderFindingCards } from "./findings.js";
import { LIMITS_HINT, renderLimitCards } from "./limits.js";
import { renderProxyTable } from "./proxies.js";
import { renderTenantTable } from "./tenants.js";
import { renderVerdicts } from "./verdicts.js";

const [MAX_FINDINGS, MAX_LIMITS, MAX_FLOWS] = [3, 4, 10];

/** @param {Context} context */
export function renderOverview(context) {
  const { params, caller, canOperate, status } = context;
  /** @param {string} view @param {unknown[]} list @param {number} shownCount @param {number} moreCount */
  const renderRemainder = (view, list, shownCount, moreCount) =>
    renderOmittedCount(Math.max(0, list.length - shownCount) + moreCount, buildLink(view, { search: params.search }));
  return [
    renderTitle("Overview", undefined, canOperate && !status.data?.is_suspended && renderSuspendButton()),
    renderResource(status, (data) => [
      renderVerdicts(data, status.isStale),
      renderTotals(data, caller),
      params.proxy !== undefined && renderSection("Proxy", undefined, renderProxyTable(data.members, status.isStale)),
      caller.tenant !== null && renderSection("Share", undefined, renderTenantTable(data.tenants, false)),
      data.findings.length > 0 &&
        renderSection(
          "Findings",
          undefined,
          renderFindingCards(data.findings.slice(0, MAX_FINDINGS), canOperate),
          renderRemainder("findings", data.findings, MAX_FINDINGS, data.more_findings),
        ),
      renderSection(
        "Active limits",
        LIMITS_HINT,
        renderLimitCards(data.limits.slice(0, MAX_LIMITS), canOperate),
        renderRemainder("limits", data.limits, MAX_LIMITS, data.more_limits),
      ),
      renderSection(
        "Clients",
        "Throttled first, then by rate",
        renderFlowTable(data.clients.slice(0, MAX_FLOWS)),
        renderRemainder("clients", data.clients, MAX_FLOWS, data.more_clients),
      ),
    ]),
  ];
}

/** @param {Status} status @param {Caller} caller */
const renderTotals = (status, caller) =>
  renderFigures([
    ["Produced", formatByteRate(status.produce_rate)],
    ["Fetched", formatByteRate(status.fetch_rate)],
    ["Connections", formatNumber(status.connections)],
    ["Proxies", status.is_fleet && caller.tenant === null && status.proxies !== null && formatNumber(status.proxies)],
  ]);
