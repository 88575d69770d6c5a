// One client: its diagnoses and traffic, the rules that apply to it with their headroom, its findings and its history.

import { renderBlockButton, renderEndButton, renderForgiveButton, renderNewLimitButton } from "../actions.js";
import { renderBar } from "../charts.js";
import {
  renderBanner,
  renderFigures,
  renderOmittedCount,
  renderResource,
  renderSection,
  renderTable,
  renderTitle,
} from "../components.js";
import { tags } from "../dom.js";
import { formatQuotaValue } from "../format.js";
import { joinParts, renderName, renderTenantLink } from "../names.js";
import { requestResource } from "../resources.js";
import { buildLink } from "../route.js";
import { FLOW_COLUMNS, LOAD_COLUMNS, NO_TRAFFIC_TEXT, getFlowKey, renderTopicLink } from "./clients.js";
import { renderFindingCards } from "./findings.js";
import { renderHistoryTable } from "./history.js";
import { getLimitTone, renderLimitCards } from "./limits.js";
import { renderProxyTable } from "./proxies.js";
import {
  RULES_POLL_INTERVAL_MS,
  formatSource,
  isLive,
  renderRuleActions,
  renderRuleOrigin,
  renderRuleText,
} from "./rules.js";
import { renderVerdicts } from "./verdicts.js";

const { a, div, p, strong } = tags;

/** @param {Route["params"]} params @returns {ClientName} */
export const selectClient = ({ user = "ANONYMOUS", client_id = "" }) => ({ user, client_id });

/** @param {Context} context */
export function renderClient(context) {
  const { params, status, canOperate } = context;
  const client = selectClient(params);
  const explanation = requestResource("explain", client, RULES_POLL_INTERVAL_MS);
  const block = explanation.data?.rules.find(
    ({ winner }) => winner.quota.key === "blocked" && winner.quota.value !== 0 && !winner.shadow,
  );
  const [tenant, origin] = [explanation.data?.tenant, status.data?.load[0]];
  const usageLink = a({ href: buildLink("usage", { ...client, by: "client_id" }) }, "Usage");
  const details = joinParts(
    ["User ", renderName(client.user)],
    tenant && ["tenant ", renderTenantLink(tenant)],
    origin?.library,
    origin?.address,
    usageLink,
  );
  return [
    renderTitle(
      renderName(client.client_id),
      details,
      canOperate && [
        renderNewLimitButton(client),
        renderForgiveButton(client),
        !block && renderBlockButton(client, true),
      ],
    ),
    div({ id: "block", class: "banners" }, block && renderBlock(block, client, canOperate)),
    renderResource(status, (data) => [
      renderVerdicts(data, status.isStale),
      data.findings.length > 0 && renderSection("Findings", undefined, renderFindingCards(data.findings, canOperate)),
      renderSection(
        "Traffic",
        undefined,
        renderTable(
          data.clients,
          getFlowKey,
          [...FLOW_COLUMNS, { title: "Topics", render: renderTopics }],
          NO_TRAFFIC_TEXT,
        ),
      ),
    ]),
    renderSection(
      "Rules that apply",
      undefined,
      renderResource(explanation, (data) => renderExplanation(data, client, context)),
    ),
    status.data &&
      renderResource(status, (data) => [
        data.limits.length > 0 &&
          renderSection(
            "Budgets",
            "Each rate includes the clients that share the budget",
            renderLimitCards(data.limits, canOperate, client),
            renderOmittedCount(data.more_limits),
          ),
        data.load.length > 0 &&
          renderSection(
            "Load on the brokers",
            undefined,
            renderFigures(LOAD_COLUMNS.map(({ title, render }) => [title, render(data.load[0])])),
          ),
        data.is_fleet &&
          data.members.length > 0 &&
          renderSection(
            "Proxies",
            "This client's traffic on each",
            renderProxyTable(data.members, status.isStale),
            renderOmittedCount(data.more_members),
          ),
      ]),
    renderSection("History", undefined, renderHistoryTable(client)),
  ];
}

/** @param {Flow} flow */
const renderTopics = ({ topics = [], has_more_topics: hasMore }) =>
  joinParts(...topics.map(renderTopicLink), hasMore && "and others");

/** A live block can be removed. One from the config file can only be overridden. @param {AppliedRule} block @param {ClientName} client @param {boolean} canOperate */
function renderBlock({ winner, shared_by: effect }, client, canOperate) {
  const action = canOperate && (isLive(winner) ? renderEndButton(winner) : renderBlockButton(client, false));
  return renderBanner("danger", [strong(effect), div(winner.text), renderRuleOrigin(winner)], action);
}

/** @param {Explanation} explanation @param {ClientName} client @param {Context} context */
function renderExplanation(
  { rules, tenancy, tenant_quotas: tenantRules = [], overloads = [] },
  client,
  { status, canOperate },
) {
  const rows = [
    ...rules,
    ...tenantRules.filter((entry) => entry.in_force).map((winner) => ({ winner, shared_by: "", losers: [] })),
  ];
  /** @type {Column<AppliedRule>[]} */
  const columns = [
    {
      title: "Rule",
      render: ({ winner, shared_by: sharing, losers }) => [
        renderRuleText(winner),
        [sharing, ...losers.map((loser) => `Overrides ${loser.text} (${formatSource(loser)}).`)].map((text) =>
          div({ class: "muted" }, text),
        ),
      ],
    },
    { title: "Headroom", type: "word", render: ({ winner }) => renderHeadroom(winner, status) },
    { title: "Source", render: ({ winner }) => renderRuleOrigin(winner) },
    { title: "Actions", type: "actions", render: ({ winner }) => canOperate && renderRuleActions(winner, client) },
  ];
  return [
    renderTable(
      rows,
      ({ winner }) => [winner.quota.tenant, winner.quota.key, winner.shadow],
      columns,
      "No rule applies to this client.",
    ),
    [...tenancy, ...overloads].map((sentence) => p({ class: "muted" }, sentence)),
  ];
}

/** @param {RuleEntry} entry @param {Context["status"]} status */
function renderHeadroom({ quota, shadow }, { data, isStale }) {
  if (!/_(rate|percentage)$/.test(quota.key)) return undefined;
  const fields = /** @type {const} */ (["tenant", "user", "client_id", "ip", "topic"]);
  const limit = data?.limits.find(
    ({ key, shadow: isShadow, target }) =>
      key === quota.key && isShadow === shadow && fields.every((field) => target[field] === quota[field]),
  );
  // A budget that the status lacks is idle only if the status is complete.
  const isComplete = data && !data.more_limits && !data.notices.some(({ state }) => state === "unknown");
  if (isStale || (!limit && !isComplete)) return div({ class: "accent unknown" }, "Unknown");
  const { headroom, rate, allowed } = limit ?? { headroom: quota.value ?? 0, rate: 0, allowed: quota.value ?? 0 };
  const tone = limit ? getLimitTone(limit) : "neutral";
  return [
    div({ class: `accent ${tone}` }, headroom > 0 ? formatQuotaValue(quota.key, headroom) : "None"),
    div({ class: "muted" }, `${formatQuotaValue(quota.key, rate)} of ${formatQuotaValue(quota.key, allowed)} used`),
    renderBar(tone, rate / allowed),
  ];
}
