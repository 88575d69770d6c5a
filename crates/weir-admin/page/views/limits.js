// The limits in use, with their charts, and all rules.

import { renderRaiseButton, renderSuspendButton } from "../actions.js";
import { renderRateChart } from "../charts.js";
import {
  getRowLimit,
  renderEmptyState,
  renderOmittedCount,
  renderResource,
  renderSection,
  renderTitle,
} from "../components.js";
import { tags } from "../dom.js";
import { formatCount, formatQuotaValue } from "../format.js";
import { isLive, renderRuleTable, requestRules } from "./rules.js";

const { article, div, p } = tags;

export const LIMITS_HINT = "The busiest budget of each; the dashed line is the allowed rate";

/** @param {Limit} limit @returns {Tone} */
export const getLimitTone = ({ shadow, clients }) => (shadow ? "shadow" : clients > 0 ? "danger" : "neutral");

/** @param {Limit[]} limits @param {boolean} canOperate @param {ClientName} [client] */
export const renderLimitCards = (limits, canOperate, client) =>
  limits.length
    ? div(
        { class: "cards" },
        limits.map((limit) => renderLimitCard(limit, canOperate, client)),
      )
    : renderEmptyState("No limit is in use.");

/** @param {Limit} limit @param {boolean} canOperate @param {ClientName} [client] */
function renderLimitCard(limit, canOperate, client) {
  const { rule, target, key, shadow, rate, allowed, budgets, clients } = limit;
  const effect =
    clients > 0 ? `${shadow ? "Would throttle" : "Throttling"} ${formatCount(clients, "client")}` : "Not throttling";
  // A disk guard limit has no target, and the clients of no tenant have no ceiling.
  const canRaise = canOperate && !shadow && Object.values(target).some(Boolean);
  return article(
    {
      "data-key": JSON.stringify([key, shadow, Object.keys(target).length ? target : rule, limit.scope]),
      class: `card ${getLimitTone(limit)}`,
    },
    p({ class: "accent" }, `${formatQuotaValue(key, rate)} of ${formatQuotaValue(key, allowed)}`),
    div(
      { class: "effect" },
      p({ class: clients === 0 && "muted" }, effect),
      canRaise && renderRaiseButton(target, limit, client),
    ),
    p(rule),
    budgets > 1 &&
      p({ class: "muted" }, `${formatQuotaValue(key, limit.total_rate)} over ${formatCount(budgets, "budget")}`),
    limit.history.length > 0 && renderRateChart(limit.history),
  );
}

/** @param {Context} context */
export function renderLimits({ params, status, canOperate }) {
  const rules = requestRules({ search: params.search, limit: getRowLimit() });
  return [
    renderTitle("Limits", undefined, canOperate && !status.data?.is_suspended && renderSuspendButton()),
    renderSection(
      "Active limits",
      LIMITS_HINT,
      renderResource(status, (data) => [
        renderLimitCards(data.limits, canOperate),
        renderOmittedCount(data.more_limits),
      ]),
    ),
    renderResource(rules, ({ quotas, tenant_quotas: tenantRules = [], more }) => {
      const entries = [...quotas, ...tenantRules];
      const fileEntries = entries.filter((entry) => !isLive(entry));
      return [
        renderSection(
          "Overrides",
          "Live values, which take precedence over the config file",
          renderRuleTable(entries.filter(isLive), canOperate, "No live values."),
        ),
        (fileEntries.length > 0 || !more) &&
          renderSection(
            "Config file",
            undefined,
            renderRuleTable(fileEntries, canOperate, "The config file has no rules."),
          ),
        renderOmittedCount(more),
      ];
    }),
  ];
}
