// Formats numbers, rates and times for display.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const THREE_DIGITS = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
const DATE_AND_TIME = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
  timeZoneName: "short",
});

/** @param {number} number */
export const formatNumber = (number) => THREE_DIGITS.format(Math.round(number * 1000) / 1000);

/** @param {number} fraction */
export const formatPercent = (fraction) =>
  fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`;

/** @param {number} count @param {string} noun @param {string} [plural] */
export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${formatNumber(count)} ${count === 1 ? noun : plural}`;

/** @param {number} bytes */
export function formatBytes(bytes) {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${formatNumber(power ? bytes / 1024 ** power : Math.round(bytes)).replace(",", "")} ${BYTE_UNITS[power]}`;
}

/** @param {number} rate */
export const formatByteRate = (rate) => `${formatBytes(rate)}/s`;

/** @param {number | null | undefined} seconds */
export const formatLatency = (seconds) =>
  seconds == null
    ? ""
    : seconds < 1
      ? `${formatNumber(Math.round(seconds * 1e4) / 10)} ms`
      : `${formatNumber(seconds)} s`;

/** @param {number} seconds */
export function formatDuration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 59.5) return `${Math.max(0, Math.round(seconds))} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
  return `${Math.round(minutes / (24 * 60))} days`;
}

/** Formats a time in the browser's zone. @param {string | number} time RFC 3339 text, or Unix milliseconds */
export const formatTime = (time) => DATE_AND_TIME.format(new Date(time));

/** @param {string} key */
export const isByteRateKey = (key) => /_(byte_rate|guarantee)$/.test(key);

/** @param {string} key */
export const isFlagKey = (key) => ["blocked", "exempt", "suspended"].includes(key);

/** Formats a value in the unit of the quota `key`. @param {string} key @param {number} value */
export function formatQuotaValue(key, value) {
  if (isByteRateKey(key)) return formatByteRate(value);
  if (isFlagKey(key)) return String(value !== 0);
  return formatNumber(value) + (key.endsWith("_rate") ? "/s" : key.endsWith("_percentage") ? "%" : "");
}
