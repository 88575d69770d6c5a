// The traffic of clients and topics, and the broker time that clients cost.

import { renderOmittedCount, renderResource, renderSection, renderTable, renderTitle } from "../components.js";
import { tags } from "../dom.js";
import { formatByteRate, formatBytes, formatLatency, formatNumber, formatPercent } from "../format.js";
import { joinParts, renderClientLink, renderName, renderTenantLink } from "../names.js";
import { buildLink } from "../route.js";

const { a, div } = tags;

export const NO_TRAFFIC_TEXT = "No traffic in the last few seconds.";
/** Lower rates are the remainder of a moving average. */
const MIN_SHOWN_RATE = 0.01;
/** @type {[LoadRate, string][]} */
const LOAD_RATES = [
  ["produce_request_rate", "Produce/s"],
  ["fetch_request_rate", "Fetch/s"],
  ["metadata_request_rate", "Metadata/s"],
  ["offset_commit_rate", "Commits/s"],
  ["group_join_rate", "Joins/s"],
  ["other_request_rate", "Other/s"],
  ["producer_id_rate", "New ids/s"],
  ["connection_creation_rate", "Connects/s"],
];

/** @type {Column<Flow>[]} */
export const FLOW_COLUMNS = [
  { title: "Direction", type: "word", render: (flow) => flow.direction },
  { title: "Rate", type: "number", render: (flow) => formatByteRate(flow.byte_rate) },
  { title: "Requests/s", type: "number", render: (flow) => formatNumber(flow.request_rate) },
  {
    title: "Broker latency",
    type: "number",
    hint: "For Fetch, the latency in excess of max_wait_ms",
    render: (flow) => formatLatency(flow.broker_seconds),
  },
  { title: "Throttling", render: renderThrottling },
];

/** @type {Column<ClientLoad>[]} */
export const LOAD_COLUMNS = [
  {
    title: "Broker time",
    type: "number",
    hint: "An estimated percentage of one broker thread",
    render: (load) => `${load.broker_percentage.toFixed(1)}%`,
  },
  ...LOAD_RATES.map(
    ([field, title]) =>
      /** @type {Column<ClientLoad>} */ ({
        title,
        type: "number",
        render: (load) => load[field] >= MIN_SHOWN_RATE && formatNumber(load[field]),
      }),
  ),
  { title: "Connections", type: "number", render: (load) => formatNumber(load.connections) },
  { title: "Batch size", type: "number", render: (load) => load.batch_bytes !== null && formatBytes(load.batch_bytes) },
];

/** @param {Flow} flow */
export const getFlowKey = (flow) => [flow.topic, flow.user, flow.client_id, flow.tenant, flow.direction];

/** @param {Flow} flow */
function renderThrottling(flow) {
  const refusals = flow.refusal_rate >= MIN_SHOWN_RATE && `${formatNumber(flow.refusal_rate)} refusals/s`;
  const delay = (flow.throttled > 0 || !refusals) && `Throttled ${formatPercent(flow.throttled)} of the time`;
  /** @param {Tone} tone @param {Content} effect @param {string} rule */
  const renderCause = (tone, effect, rule) => [div({ class: `accent ${tone}` }, effect), div({ class: "muted" }, rule)];
  return [
    flow.throttled_by && renderCause("danger", joinParts(delay, refusals), flow.throttled_by),
    flow.shadow_throttled_by &&
      renderCause(
        "shadow",
        `Would be throttled ${formatPercent(flow.shadow_throttled)} of the time`,
        flow.shadow_throttled_by,
      ),
  ];
}

/** @param {Flow[]} flows */
export const renderFlowTable = (flows) =>
  renderTable(
    flows,
    getFlowKey,
    [
      { title: "Client.id and user", render: renderClientLink },
      { title: "Tenant", type: "word", render: (flow) => renderTenantLink(flow.tenant) },
      ...FLOW_COLUMNS,
    ],
    NO_TRAFFIC_TEXT,
  );

/** Links to the clients that use `topic`. @param {string} topic */
export const renderTopicLink = (topic) => a({ href: buildLink("clients", { search: topic }) }, renderName(topic));

/** @param {Context} context */
export const renderClients = ({ status, caller }) => [
  renderTitle("Clients"),
  renderResource(status, (data) => [
    renderSection(
      "Traffic",
      "Throttled first, then by rate",
      renderFlowTable(data.clients),
      renderOmittedCount(data.more_clients),
    ),
    renderSection(
      "Broker time",
      "What each client costs the brokers",
      renderTable(
        data.load,
        (load) => [load.user, load.client_id],
        [{ title: "Client.id and user", render: renderClientLink }, ...LOAD_COLUMNS],
        NO_TRAFFIC_TEXT,
      ),
      renderOmittedCount(data.more_load),
    ),
    caller.tenant === null &&
      renderSection(
        "Topics",
        undefined,
        renderTable(
          data.topics,
          getFlowKey,
          [{ title: "Topic", render: (flow) => renderTopicLink(flow.topic ?? "") }, ...FLOW_COLUMNS],
          NO_TRAFFIC_TEXT,
        ),
        renderOmittedCount(data.more_topics),
      ),
  ]),
];
