// The operator's actions. Each function returns a button that opens the action's dialog.

import { renderBanner, renderButton, renderSelect } from "./components.js";
import { openDialog } from "./dialog.js";
import { tags } from "./dom.js";
import { formatCount, formatQuotaValue, isByteRateKey } from "./format.js";
import { renderName } from "./names.js";

const { input, label, span } = tags;

/** The keys are seconds. @type {Record<string, string>} */
const DURATIONS = {
  900: "15 minutes",
  3600: "1 hour",
  14400: "4 hours",
  86400: "24 hours",
  604800: "7 days",
  "": "Until it is removed",
};
const CLIENT_KEYS = [
  "producer_byte_rate",
  "consumer_byte_rate",
  "request_rate",
  "request_percentage",
  "producer_id_rate",
  "metadata_request_rate",
  "offset_commit_rate",
  "group_join_rate",
  "connection_creation_rate",
  "max_connections",
];
const TENANT_KEYS = ["producer_byte_rate", "consumer_byte_rate", "producer_guarantee", "consumer_guarantee", "weight"];
/** @type {[keyof Target, string][]} */
const TARGET_FIELDS = [
  ["tenant", "Tenant"],
  ["user", "User"],
  ["client_id", "Client.id"],
  ["ip", "Address"],
  ["topic", "Topic"],
];
/** No rule can have these names: the empty one, weir's placeholders, shortened names, and those that were not UTF-8. */
const UNMATCHABLE_NAME = /^(<other>|<unresolved>|<unidentified>)?$|…[0-9a-f]{8}$|\ufffd/;

/** @param {Target} target @returns {Target} */
const pickTarget = (target) =>
  Object.fromEntries(TARGET_FIELDS.flatMap(([field]) => (target[field] == null ? [] : [[field, target[field]]])));

/** @param {Target} target @returns {[string, Content][]} */
const summarizeTarget = (target) =>
  TARGET_FIELDS.flatMap(([field, title]) => (target[field] == null ? [] : [[title, renderName(target[field])]]));

/** @param {Fields} fields @returns {[string, Content]} */
const summarizeDuration = ({ duration }) => [
  "Duration",
  duration ? `${DURATIONS[duration]}; then the previous state returns` : DURATIONS[""],
];

/** @param {Fields} fields */
const describeDuration = ({ duration }) => (duration ? `for ${DURATIONS[duration]}` : "until it is removed");

/** @param {string} defaultSeconds */
const renderDurationField = (defaultSeconds) =>
  renderSelect("Duration", { name: "duration", value: defaultSeconds }, DURATIONS);

/** @param {TargetChoice[]} choices */
const renderTargetField = (choices) => [
  choices[0].isFallback &&
    renderBanner(
      "warning",
      `No rule can name this client alone. The change applies to: ${choices[0].title.toLowerCase()}.`,
    ),
  choices.length > 1 &&
    renderSelect(
      "Applies to",
      { name: "target", value: "0" },
      Object.fromEntries(choices.map(({ title }, index) => [index, title])),
    ),
];

/** @param {TargetChoice[]} choices @param {Fields} fields */
const getChoice = (choices, fields) => choices[Number(fields.target ?? 0)];

/** @param {TargetChoice} choice @param {object} change @param {Fields} fields */
const buildChangeBody = ({ target, isLiteral }, change, { duration }) => ({
  changes: [{ ...pickTarget(target), value: null, ...change }],
  literal: isLiteral,
  for_seconds: duration ? Number(duration) : undefined,
});

/** @param {Target} target @returns {TargetChoice} */
const createRuleChoice = (target) => ({ title: "Every client under this rule", target, isLiteral: false });

/**
 * Returns the entities that can name `client`, narrowest first. The server escapes the literal names.
 * @param {ClientName} client @returns {TargetChoice[]}
 */
function listClientChoices({ user, client_id }) {
  const [hasUser, hasClientId] = [user, client_id].map((name) => !UNMATCHABLE_NAME.test(name));
  return [
    ...(hasUser && hasClientId ? [{ title: "Only this client", target: { user, client_id } }] : []),
    ...(hasUser ? [{ title: "Every client of this user", target: { user } }] : []),
    ...(hasClientId ? [{ title: "This client.id, of any user", target: { client_id } }] : []),
  ].map((choice) => ({ ...choice, isLiteral: true, isFallback: !(hasUser && hasClientId) }));
}

/** @param {string} text @param {Action} action @param {Attributes} [attributes] */
const renderActionButton = (text, action, attributes) =>
  renderButton(text, () => openDialog(action), { "aria-haspopup": "dialog", ...attributes });

/**
 * @param {string} text @param {string} title @param {TargetChoice[]} choices
 * @param {{keys: string[], scope?: ?string, currentValue?: ?number, proposedValue?: ?number}} limit
 */
function renderLimitButton(text, title, choices, { keys, scope, currentValue, proposedValue }) {
  const getKey = (/** @type {Fields} */ fields) => fields.key ?? keys[0];
  const proposedText =
    proposedValue == null
      ? ""
      : isByteRateKey(keys[0])
        ? formatQuotaValue(keys[0], proposedValue)
        : String(proposedValue);
  return renderActionButton(text, {
    title,
    tone: "neutral",
    path: "quotas",
    renderFields: (fields) => [
      renderTargetField(choices),
      keys.length > 1 &&
        renderSelect("Key", { name: "key", value: keys[0] }, Object.fromEntries(keys.map((key) => [key, key]))),
      label(
        { "data-key": "value" },
        span(currentValue == null ? "Value" : `New value (now ${formatQuotaValue(keys[0], currentValue)})`),
        input({
          name: "value",
          value: proposedText,
          placeholder: isByteRateKey(getKey(fields)) ? "10 MiB/s" : "50",
          required: true,
          pattern: ".*\\S.*",
          autocomplete: "off",
        }),
      ),
      renderDurationField("3600"),
    ],
    summarize: (fields) => {
      const scopeText =
        scope && getKey(fields) !== "max_connections" && (scope === "cluster" ? ", over all brokers" : ", per broker");
      return [
        ...summarizeTarget(getChoice(choices, fields).target),
        ["Limit", [`${getKey(fields)} = ${fields.value}`, scopeText]],
        summarizeDuration(fields),
      ];
    },
    buildBody: (fields) => {
      const change = {
        key: getKey(fields),
        value_text: fields.value.trim(),
        scope: getKey(fields) === "max_connections" ? undefined : (scope ?? undefined),
      };
      return change.value_text ? buildChangeBody(getChoice(choices, fields), change, fields) : undefined;
    },
    describeResult: (fields) => `${getKey(fields)} is ${fields.value} ${describeDuration(fields)}.`,
  });
}

/**
 * Proposes twice the value. With `client`, the operator can raise the limit for that client alone.
 * @param {Target} target In rule syntax @param {{key: string, value: ?number, scope?: ?string}} limit @param {ClientName} [client]
 */
export function renderRaiseButton(target, { key, value, scope }, client) {
  const isClientRule = target.tenant == null && target.topic == null && target.ip == null;
  const clientChoices =
    client && isClientRule
      ? listClientChoices(client)
          .slice(0, 1)
          .filter((choice) => !choice.isFallback)
      : [];
  // A rule that already names this client.id is changed in place.
  const isOwnRule = client && target.client_id === client.client_id && (target.user ?? client.user) === client.user;
  const choices = isOwnRule ? [createRuleChoice(target)] : [...clientChoices, createRuleChoice(target)];
  const limit = {
    keys: [key],
    scope: target.tenant == null ? scope : undefined,
    currentValue: value,
    proposedValue: value && 2 * value,
  };
  return renderLimitButton("Raise…", target.tenant == null ? "Raise the limit" : "Raise the ceiling", choices, limit);
}

/** @param {ClientName} client */
export function renderNewLimitButton(client) {
  const choices = listClientChoices(client);
  return (
    choices.length > 0 &&
    renderLimitButton("Set a limit…", "Set a limit", choices, { keys: CLIENT_KEYS, scope: "cluster" })
  );
}

/** @param {string} tenant */
export const renderTenantValueButton = (tenant) =>
  renderLimitButton("Set a value…", "Set a tenant's value", [createRuleChoice({ tenant })], { keys: TENANT_KEYS });

/** @param {Quota} quota The rule that a finding proposes */
export const renderContainButton = (quota) =>
  renderLimitButton("Contain…", "Contain the client", [createRuleChoice(quota)], {
    keys: [quota.key],
    scope: quota.scope,
    proposedValue: quota.value,
  });

/** Removes a live value. @param {RuleEntry} entry */
export function renderEndButton({ quota, text }) {
  if (quota.key === "suspended") return renderResumeButton();
  const isBlock = quota.key === "blocked" && quota.value !== 0;
  return renderActionButton(isBlock ? "Unblock…" : "End…", {
    title: isBlock ? "End the block" : "End the override",
    tone: "neutral",
    path: "quotas",
    summarize: () => [
      ...summarizeTarget(quota),
      ["Removes", text],
      ["Effect", "The value that it overrides, if any, applies again."],
    ],
    buildBody: (fields) => buildChangeBody(createRuleChoice(quota), { key: quota.key }, fields),
    describeResult: () => `Removed: ${text}.`,
  });
}

/** Blocks `client`, or exempts it from a broader block. @param {ClientName} client @param {boolean} isBlocked The state to set */
export function renderBlockButton(client, isBlocked) {
  const choices = listClientChoices(client);
  const effect = isBlocked
    ? "Open connections are closed, and new ones are refused."
    : "Connections are accepted again. The block stays for other clients.";
  /** @type {Action} */
  const action = {
    title: isBlocked ? "Block" : "Unblock",
    tone: isBlocked ? "danger" : "neutral",
    path: "quotas",
    renderFields: () => [renderTargetField(choices), renderDurationField("3600")],
    summarize: (fields) => [
      ["Applies to", getChoice(choices, fields).title],
      ...summarizeTarget(getChoice(choices, fields).target),
      ["Effect", effect],
      summarizeDuration(fields),
    ],
    buildBody: (fields) =>
      buildChangeBody(getChoice(choices, fields), { key: "blocked", value: Number(isBlocked) }, fields),
    describeResult: (fields) => `${isBlocked ? "Blocked" : "Unblocked"} ${describeDuration(fields)}.`,
  };
  return choices.length > 0 && renderActionButton(`${action.title}…`, action);
}

/** @param {ClientName} client */
export const renderForgiveButton = ({ user, client_id }) =>
  renderActionButton("Forgive…", {
    title: "Forgive the debt",
    tone: "neutral",
    path: "forgive",
    summarize: () => [
      ...summarizeTarget({ user, client_id }),
      [
        "Effect",
        "Every budget that this client uses loses its debt, on every proxy, also for the clients that share it. The limits stay.",
      ],
    ],
    buildBody: () => ({ user, client_id }),
    describeResult: (_, /** @type {string[]} */ rules) =>
      rules.length
        ? `Forgave the debt of ${formatCount(rules.length, "budget")}: ${rules.join("; ")}.`
        : "Forgiven. This proxy had no debt for the client.",
  });

export const renderSuspendButton = () =>
  renderActionButton("Suspend all limits…", {
    title: "Suspend all limits",
    tone: "suspended",
    path: "quotas",
    renderFields: () => renderDurationField("900"),
    summarize: (fields) => [
      ["Applies to", "Every client, on every proxy"],
      ["Effect", "No limit or block is enforced. Metering continues."],
      summarizeDuration(fields),
    ],
    buildBody: (fields) => buildChangeBody(createRuleChoice({}), { key: "suspended", value: 1 }, fields),
    describeResult: (fields) => `Limits are suspended ${describeDuration(fields)}.`,
  });

export const renderResumeButton = () =>
  renderActionButton("Resume…", {
    title: "Resume all limits",
    tone: "neutral",
    path: "quotas",
    summarize: () => [
      ["Applies to", "Every client, on every proxy"],
      ["Effect", "Limits and blocks are enforced again."],
    ],
    buildBody: (fields) => buildChangeBody(createRuleChoice({}), { key: "suspended" }, fields),
    describeResult: () => "The suspension is removed.",
  });
