// The brokers' state, the clients of an overloaded broker, and the log directories.

import { renderBar } from "../charts.js";
import {
  renderBadge,
  renderFigures,
  renderOmittedCount,
  renderResource,
  renderSection,
  renderStateBadge,
  renderTable,
  renderTitle,
} from "../components.js";
import { tags } from "../dom.js";
import { formatBytes, formatCount, formatDuration, formatLatency, formatNumber, formatPercent } from "../format.js";
import { renderClientLink, renderName, renderTenantLink } from "../names.js";

const { p, span } = tags;

/** @param {Context} context */
export const renderBrokers = ({ status }) => [
  renderTitle("Brokers", "As the proxies observe them"),
  renderResource(status, (data) => [
    renderBrokerTable(data.brokers, status.isStale),
    data.overloaded_brokers.map(renderOverload),
    renderSection("Disks", undefined, renderDiskTable(data.disks), renderOmittedCount(data.more_disks)),
  ]),
];

/** @param {Broker[]} brokers @param {boolean} isStale */
function renderBrokerTable(brokers, isStale) {
  /** @type {Column<Broker>[]} */
  const columns = [
    { title: "Broker", type: "word", render: (broker) => span({ class: "primary" }, broker.name) },
    {
      title: "State",
      type: "word",
      render: (broker) =>
        broker.is_overloaded && !isStale
          ? renderBadge("danger", "Overloaded")
          : renderStateBadge(broker.state, isStale),
    },
    { title: "Latency", type: "number", render: (broker) => formatLatency(broker.latency_seconds) },
    { title: "Observation", render: (broker) => broker.text },
  ];
  // The server orders healthy brokers by latency, which would move their rows on every refresh.
  const sortedBrokers = brokers.toSorted(
    (left, right) =>
      Number(right.state === "slowing") - Number(left.state === "slowing") ||
      left.name.localeCompare(right.name, "en", { numeric: true }),
  );
  return renderTable(sortedBrokers, (broker) => broker.name, columns, "No broker has been sent a request recently.");
}

/** @param {Overload} overload */
function renderOverload(overload) {
  const { is_enforced: isEnforced, more_slowed_clients: moreCount } = overload;
  /** @type {Column<Overload["clients"][number]>[]} */
  const columns = [
    { title: "Client.id and user", render: renderClientLink },
    { title: "Tenant", type: "word", render: (client) => renderTenantLink(client.tenant) },
    {
      title: "Share of load",
      type: "word",
      render: (client) => [formatPercent(client.load), renderBar("neutral", client.load)],
    },
    { title: "Requests/s", type: "number", render: (client) => formatNumber(client.request_rate) },
    { title: "Wait in weir", type: "number", render: (client) => formatLatency(client.wait_seconds) },
    {
      title: "Effect",
      type: "word",
      render: (client) =>
        client.is_slowed && (isEnforced ? renderBadge("danger", "Slowed") : renderBadge("shadow", "Would be slowed")),
    },
  ];
  return renderSection(
    `Overload of broker ${overload.broker}`,
    undefined,
    renderFigures([
      ["Overload control", overload.is_backing_off ? "Backing off" : isEnforced ? "Enforced" : "Shadow"],
      ["Queueing in the broker", formatLatency(overload.queueing_seconds)],
      ["In-flight limit", overload.in_flight_limit !== null && formatNumber(overload.in_flight_limit)],
      ["Waiting requests", formatNumber(overload.waiting_requests)],
    ]),
    renderTable(overload.clients, (client) => [client.user, client.client_id], columns, "No client is listed."),
    moreCount > 0 && p({ class: "muted" }, `${formatCount(moreCount, "more slowed client")} not shown.`),
  );
}

/** @param {Disk[]} disks */
function renderDiskTable(disks) {
  const getUsedFraction = (/** @type {Disk} */ disk) => 1 - disk.usable_bytes / Math.max(1, disk.total_bytes);
  /** @type {Column<Disk>[]} */
  const columns = [
    { title: "Log directory", render: (disk) => renderName(disk.path) },
    { title: "Broker", type: "word", render: (disk) => disk.broker },
    {
      title: "Used",
      type: "word",
      render: (disk) => [
        formatPercent(getUsedFraction(disk)),
        renderBar(disk.is_filling ? "danger" : "neutral", getUsedFraction(disk)),
      ],
    },
    { title: "Free", type: "number", render: (disk) => formatBytes(disk.usable_bytes) },
    { title: "Size", type: "number", render: (disk) => formatBytes(disk.total_bytes) },
    {
      title: "Full in",
      type: "number",
      render: (disk) => disk.seconds_until_full !== null && formatDuration(disk.seconds_until_full),
    },
    { title: "State", type: "word", render: (disk) => disk.is_filling && renderBadge("danger", "Filling") },
  ];
  return renderTable(
    disks,
    (disk) => [disk.broker, disk.path],
    columns,
    "Unknown: the disk guard is off, or has not read the brokers' log directories.",
  );
}
