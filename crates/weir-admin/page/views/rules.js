// Rules and their live overrides: who set them, why, and when they end.

import { renderEndButton, renderRaiseButton } from "../actions.js";
import { renderBadge, renderRelativeTime, renderTable } from "../components.js";
import { tags } from "../dom.js";
import { isFlagKey } from "../format.js";
import { requestResource } from "../resources.js";

const { div } = tags;

export const RULES_POLL_INTERVAL_MS = 3000;

/** @param {Params} params */
export const requestRules = (params) => requestResource("quotas", params, RULES_POLL_INTERVAL_MS);

/** @param {RuleEntry} entry */
export const isLive = (entry) => entry.source === "live";

/** Returns `live`, or the config file's name without its directory. @param {RuleEntry} entry */
export const formatSource = ({ source }) => source.slice(source.lastIndexOf("/") + 1);

/** @param {RuleEntry} entry */
const getRuleKey = ({ quota, source, shadow, schedule, expires_at }) => [
  { ...quota, value: undefined },
  source,
  shadow,
  schedule,
  expires_at !== null,
];

/** @param {RuleEntry} entry */
export const renderRuleText = ({ text, in_force, shadow, local, schedule, conflict }) => [
  div({ class: !in_force && "muted" }, text),
  div(
    !in_force && renderBadge("unknown", "Not in force"),
    shadow && renderBadge("shadow", "Shadow"),
    local && renderBadge("warning", "Only on this proxy"),
  ),
  schedule && div({ class: "muted" }, `Schedule: ${schedule}`),
  conflict && div({ class: "accent warning" }, conflict),
];

/** @param {RuleEntry} entry */
export const renderRuleOrigin = (entry) =>
  isLive(entry)
    ? [
        div(
          { class: "accent neutral" },
          entry.expires_at ? ["Ends ", renderRelativeTime(entry.expires_at)] : "Live, with no end",
        ),
        entry.reason && div(entry.reason),
        div({ class: "muted" }, "Set ", entry.at && renderRelativeTime(entry.at), entry.by && ` by ${entry.by}`),
      ]
    : div({ class: "muted", title: entry.source }, formatSource(entry));

/** A live value is always enforced, so a shadow rule cannot be raised. @param {RuleEntry} entry @param {ClientName} [client] */
export const renderRuleActions = (entry, client) =>
  div(
    { class: "buttons" },
    entry.in_force &&
      !entry.shadow &&
      !isFlagKey(entry.quota.key) &&
      renderRaiseButton(entry.quota, entry.quota, client),
    // A removal applies to the temporary value first, so a permanent one below it has no button.
    isLive(entry) && (entry.in_force || entry.expires_at || entry.conflict) && renderEndButton(entry),
  );

/** @param {RuleEntry[]} entries @param {boolean} canOperate @param {string} emptyText */
export const renderRuleTable = (entries, canOperate, emptyText) =>
  renderTable(
    entries,
    getRuleKey,
    [
      { title: "Rule", render: renderRuleText },
      { title: "Source", render: renderRuleOrigin },
      { title: "Actions", type: "actions", render: (entry) => canOperate && renderRuleActions(entry) },
    ],
    emptyText,
  );
