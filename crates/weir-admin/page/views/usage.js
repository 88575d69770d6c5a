// Usage over a period: a chart, a table with costs, and the CSV download.

import { sendRequest } from "../api.js";
import { renderBar, renderColumnChart } from "../charts.js";
import {
  getRowLimit,
  renderBanner,
  renderButton,
  renderFigures,
  renderOmittedCount,
  renderParamSelect,
  renderResource,
  renderSection,
  renderTable,
  renderTitle,
} from "../components.js";
import { renderDismissibleBanner, showToast } from "../dialog.js";
import { getControlValue, tags } from "../dom.js";
import { formatBytes, formatDuration, formatNumber, formatPercent, formatTime } from "../format.js";
import { renderName } from "../names.js";
import { requestResource } from "../resources.js";
import { buildModifiedLink, setParams } from "../route.js";

const { a, article, div, input, label, li, p, span, ul } = tags;

const POLL_INTERVAL_MS = 15_000;
const PERIODS = { "1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days" };
/** @type {Record<string, string>} */
const GROUPINGS = { tenant: "Tenant", user: "User", client_id: "Client.id", topic: "Topic" };
const FILTERS = ["tenant", "user", "client_id"];
const ATTRIBUTIONS = { backfill: "Fill in missing", recorded: "As recorded", current: "As of today" };
const PRICES = {
  produce_price: "Price per GiB produced",
  fetch_price: "Price per GiB fetched",
  request_price: "Price per 1M requests",
  bill: "Bill to divide",
};
/** @type {Record<string, {title: string, fields: UsageField[], format: (value: number) => string}>} */
const METRICS = {
  bytes: { title: "Bytes", fields: ["produce_bytes", "fetch_bytes"], format: formatBytes },
  produced: { title: "Produced", fields: ["produce_bytes"], format: formatBytes },
  fetched: { title: "Fetched", fields: ["fetch_bytes"], format: formatBytes },
  requests: { title: "Requests", fields: ["requests"], format: formatNumber },
  throttled: { title: "Throttled", fields: ["throttled_seconds"], format: formatDuration },
};
const COLUMN_METRICS = [METRICS.produced, METRICS.fetched, METRICS.requests, METRICS.throttled];

/** @param {Context} context */
export function renderUsage({ params, caller }) {
  const levels = (params.by ?? (caller.tenant === null ? "tenant" : "client_id")).split(",");
  const passedParams = Object.fromEntries(
    ["until", ...FILTERS, ...Object.keys(PRICES)].map((name) => [name, params[name]]),
  );
  const query = {
    ...passedParams,
    since: params.since ?? "24h",
    by: levels.join(),
    attribution: params.attribution ?? "backfill",
  };
  const metricName = Object.hasOwn(METRICS, params.chart ?? "") ? String(params.chart) : "bytes";
  const usage = requestResource("usage", { ...query, limit: getRowLimit(), points: 60, top: 5 }, POLL_INTERVAL_MS);
  return [
    renderTitle(
      "Usage",
      undefined,
      renderButton("Download CSV", () => downloadCsv(query)),
    ),
    renderControls(query, levels, metricName, caller.tenant !== null),
    renderResource(usage, (report) => [
      div(
        { class: "banners" },
        report.notes?.map((note) => renderBanner("neutral", note)),
      ),
      renderFigures(COLUMN_METRICS.map(({ title, fields, format }) => [title, format(report.total[fields[0]])])),
      report.series && renderSeries(report.series, METRICS[metricName]),
      renderSection(
        "Totals",
        report.from && report.until && `${formatTime(report.from)} to ${formatTime(report.until)}`,
        renderRows(report, levels, METRICS[metricName]),
        renderOmittedCount(report.omitted_rows),
      ),
    ]),
  ];
}

/** @param {Record<string, string | undefined> & {since: string, attribution: string}} query @param {string[]} levels @param {string} metricName @param {boolean} isTenant */
function renderControls(query, [first, second = ""], metricName, isTenant) {
  /** @param {Record<string, string>} options @param {...(string | false)} names */
  const omitOptions = (options, ...names) =>
    Object.fromEntries(Object.entries(options).filter(([name]) => !names.includes(name)));
  /** @param {string} title @param {string} name @param {Attributes} attributes */
  const renderInput = (title, name, attributes) =>
    label(
      { "data-key": name },
      span(title),
      input({
        name,
        value: query[name] ?? "",
        onchange: (/** @type {Event} */ event) => setParams({ [name]: getControlValue(event) }),
        ...attributes,
      }),
    );
  const renderDateInput = (/** @type {string} */ title, /** @type {string} */ name) =>
    renderInput(title, name, { type: "date", value: /^\d{4}-\d\d-\d\d$/.exec(query[name] ?? "")?.[0] ?? "" });
  const filters = FILTERS.filter((name) => query[name] !== undefined);
  const subgroupings = first === "topic" ? {} : omitOptions(GROUPINGS, first, "topic");
  return [
    div(
      { class: "controls" },
      renderParamSelect("Period", "since", query.since, PERIODS, (since) => ({ since, until: "" })),
      renderDateInput("From (UTC)", "since"),
      renderDateInput("Before (UTC)", "until"),
      renderParamSelect("Group by", "by", first, omitOptions(GROUPINGS, (isTenant || filters.length > 0) && "topic")),
      renderParamSelect("Then by", "subgroup", second, { "": "Nothing", ...subgroupings }, (level) => ({
        by: level ? `${first},${level}` : first,
      })),
      renderParamSelect(
        "Chart",
        "chart",
        metricName,
        Object.fromEntries(Object.entries(METRICS).map(([name, { title }]) => [name, title])),
      ),
    ),
    div(
      { class: "controls" },
      renderParamSelect(
        "Tenant attribution",
        "attribution",
        query.attribution,
        omitOptions(ATTRIBUTIONS, isTenant && "current"),
      ),
      Object.entries(omitOptions(PRICES, isTenant && "bill")).map(([name, title]) =>
        renderInput(title, name, { type: "number", min: 0, step: "any" }),
      ),
    ),
    filters.map((name) =>
      p(
        { "data-key": name },
        `${GROUPINGS[name]}: `,
        renderGroupName(String(query[name])),
        " ",
        a({ href: buildModifiedLink({ [name]: undefined }) }, "Remove filter"),
      ),
    ),
  ];
}

/** @param {string} name */
const renderGroupName = (name) => (name ? renderName(name) : span({ class: "placeholder" }, "<none>"));

/** @param {UsageSeries} series @param {typeof METRICS[string]} metric */
function renderSeries({ step_seconds: stepSeconds, starts, groups, rest }, { title, fields, format }) {
  const allGroups = [...groups, ...(rest ? [{ ...rest, name: "All others" }] : [])];
  const columns = starts.map((start, index) => {
    const values = allGroups.map((group) => fields.reduce((sum, field) => sum + group[field][index], 0));
    const parts = allGroups.flatMap(({ name }, groupIndex) =>
      values[groupIndex] ? [`${name || "<none>"} ${format(values[groupIndex])}`] : [],
    );
    return {
      start: 1000 * start,
      end: 1000 * (start + stepSeconds),
      values,
      description: [formatTime(1000 * start), ...parts].join(" · "),
    };
  });
  const description = `${title} per ${formatDuration(stepSeconds)}`;
  const legend = ul(
    { class: "legend" },
    allGroups.map(({ name }, index) => li({ class: `series-${index}` }, renderGroupName(name))),
  );
  return article(
    { id: "usage-chart", class: "card" },
    p({ class: "primary" }, description),
    renderColumnChart(columns, formatTime, format, description),
    legend,
  );
}

/** @param {UsageReport} report @param {string[]} levels @param {typeof METRICS[string]} metric */
function renderRows({ rows, subtotals = [], total }, [first, second], metric) {
  const sumMetric = (/** @type {UsageRow} */ row) => metric.fields.reduce((sum, field) => sum + row[field], 0);
  const nextLevel = FILTERS[FILTERS.indexOf(first) + 1];
  /** A name links to its breakdown by the next level. @param {UsageRow} row */
  const renderGroupLink = ({ name }) =>
    first !== "topic" && nextLevel
      ? a({ class: "primary", href: buildModifiedLink({ [first]: name, by: nextLevel }) }, renderGroupName(name))
      : renderGroupName(name);
  /** @type {Column<UsageRow>[]} */
  const columns = [
    {
      title: [first, second].flatMap((level) => GROUPINGS[level] ?? []).join(" and "),
      render: (row) =>
        row.subgroup == null ? renderGroupLink(row) : div({ class: "indented" }, renderGroupName(row.subgroup)),
    },
    {
      title: `Share of ${metric.title.toLowerCase()}`,
      type: "word",
      render: (row) => [
        formatPercent(sumMetric(row) / sumMetric(total) || 0),
        renderBar("neutral", sumMetric(row) / sumMetric(total)),
      ],
    },
    ...COLUMN_METRICS.map(
      ({ title, fields, format }) =>
        /** @type {Column<UsageRow>} */ ({ title, type: "number", render: (row) => format(row[fields[0]]) }),
    ),
    { title: "Share of cost", type: "number", render: (row) => row.share != null && formatPercent(row.share) },
    { title: "Cost", type: "number", render: (row) => row.cost?.toFixed(2) },
  ];
  const nestedRows = subtotals.length
    ? subtotals.flatMap((subtotal) => [subtotal, ...rows.filter(({ name }) => name === subtotal.name)])
    : rows;
  return renderTable(nestedRows, (row) => [row.name, row.subgroup], columns, "No usage in this period.");
}

/** The request needs the token in a header, so a plain link cannot download it. @param {Params} query */
async function downloadCsv(query) {
  try {
    const href = URL.createObjectURL(
      await (await sendRequest("usage", { params: { ...query, format: "csv" } })).blob(),
    );
    /** @type {HTMLElement} */ (a({ href, download: "weir-usage.csv" })).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    showToast(renderDismissibleBanner("danger", /** @type {Error} */ (error).message));
  }
}
