// Each proxy's health and traffic. Its name links to the overview of that proxy alone.

import { renderOmittedCount, renderResource, renderStateBadge, renderTable, renderTitle } from "../components.js";
import { tags } from "../dom.js";
import { formatByteRate, formatLatency, formatNumber } from "../format.js";
import { joinParts, renderName } from "../names.js";
import { buildLink } from "../route.js";

const { a, div } = tags;

/** @param {Member[]} members @param {boolean} isStale */
export function renderProxyTable(members, isStale) {
  const membersByName = Map.groupBy(members, (member) => member.name);
  /** A name survives a restart, but a killed proxy shares it with its successor for a while. @param {Member} member */
  const getSelector = ({ id, name }) => (membersByName.get(name)?.length === 1 ? name : id);
  /** A proxy that does not report has no figures. @param {string} title @param {(member: Member) => string} format @returns {Column<Member>} */
  const createNumberColumn = (title, format) => ({
    title,
    type: "number",
    render: (member) => member.state !== "unknown" && format(member),
  });
  /** @type {Column<Member>[]} */
  const columns = [
    {
      title: "Proxy",
      render: (member) => [
        a({ class: "primary", href: buildLink("overview", { proxy: getSelector(member) }) }, renderName(member.name)),
        div({ class: "muted" }, joinParts(member.version, member.is_self && "serves this page")),
      ],
    },
    {
      title: "Health",
      render: ({ state, problems }) => [
        renderStateBadge(state, isStale),
        problems.map((text) => div({ class: "muted" }, text)),
      ],
    },
    createNumberColumn("Produced", (member) => formatByteRate(member.produce_rate)),
    createNumberColumn("Fetched", (member) => formatByteRate(member.fetch_rate)),
    createNumberColumn("Connections", (member) => formatNumber(member.connections)),
    createNumberColumn("Clients", (member) => formatNumber(member.clients)),
    createNumberColumn("Throttled", (member) => formatNumber(member.throttled_clients)),
    createNumberColumn("Worker lag", (member) => formatLatency(member.worker_lag_seconds)),
  ];
  return renderTable(members, (member) => member.id, columns, "No proxy is listed.");
}

/** @param {Context} context */
export const renderProxies = ({ status }) => [
  renderTitle("Proxies", "Open a proxy to restrict the views to it"),
  renderResource(status, (data) => [
    renderProxyTable(data.members, status.isStale),
    renderOmittedCount(data.more_members),
  ]),
];
