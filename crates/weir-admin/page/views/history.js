// Changes to rules: who made them, when and why.

import {
  getRowLimit,
  renderBadge,
  renderMoreLink,
  renderRelativeTime,
  renderResource,
  renderTable,
  renderTitle,
} from "../components.js";
import { tags } from "../dom.js";
import { formatTime } from "../format.js";
import { joinParts } from "../names.js";
import { requestResource } from "../resources.js";

const { div } = tags;

const POLL_INTERVAL_MS = 5000;
/** @type {Record<string, [Tone, string]>} */
const KINDS = {
  set: ["neutral", "Set"],
  remove: ["unknown", "Removed"],
  expire: ["unknown", "Expired"],
  suspend: ["suspended", "Suspended"],
  resume: ["neutral", "Resumed"],
  forgive: ["neutral", "Forgiven"],
  file: ["unknown", "Config file"],
};

/** @type {Column<HistoryEntry>[]} */
const COLUMNS = [
  {
    title: "Time",
    type: "word",
    render: ({ at }) => at && [div(formatTime(at)), div({ class: "muted" }, renderRelativeTime(at))],
  },
  { title: "Kind", type: "word", render: ({ kind }) => renderBadge(...(KINDS[kind] ?? ["unknown", kind])) },
  {
    title: "Change",
    render: ({ kind, text, previous_text: previousText, expires_at: expiresAt }) => [
      div(text),
      div(
        { class: "muted" },
        joinParts(
          previousText && `was ${previousText}`,
          ["set", "suspend"].includes(kind) && expiresAt && `until ${formatTime(expiresAt)}`,
        ),
      ),
    ],
  },
  { title: "Reason", render: ({ reason }) => reason },
  { title: "Author", render: ({ by, source, kind }) => by ?? (kind === "file" && source) },
];

/** @param {Params} filter */
export function renderHistoryTable(filter) {
  const rowLimit = getRowLimit();
  // The additional entry shows whether there are more.
  const history = requestResource("history", { ...filter, kind: "all", limit: rowLimit + 1 }, POLL_INTERVAL_MS);
  return renderResource(history, (entries) => [
    renderTable(entries.slice(0, rowLimit), ({ at, kind, text }) => [at, kind, text], COLUMNS, "No changes."),
    entries.length > rowLimit && renderMoreLink(`Only the newest ${rowLimit} changes are shown.`),
  ]);
}

/** @param {Context} context */
export const renderHistory = ({ params }) => [renderTitle("History"), renderHistoryTable({ search: params.search })];
