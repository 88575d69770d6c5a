// SVG charts. The shapes stretch to their container, and the labels are HTML so that they keep their size.

import { tags } from "./dom.js";

const { div, g, line, path, rect, span, svg, title } = tags;

/** A proxy publishes one minute of a limit's history. Older samples of a fleet cover only the proxy that was asked. */
const HISTORY_SECONDS = 60;
const HEIGHT = 100;

/** @param {number} width @param {string} description @param {...Content} shapes */
const renderCanvas = (width, description, ...shapes) =>
  svg(
    { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": description },
    shapes,
  );

/** @param {Content} canvas @param {string} startLabel @param {string} endLabel @param {string} [maxLabel] */
const renderChart = (canvas, startLabel, endLabel, maxLabel) =>
  div(
    { class: "chart" },
    maxLabel && div({ class: "axis" }, maxLabel),
    canvas,
    div({ class: "axis" }, span(startLabel), span(endLabel)),
  );

/** Draws a rate as an area, and the allowed rate as a dashed line. @param {[number, number][]} history One pair per second */
export function renderRateChart(history) {
  const points = history.slice(-HISTORY_SECONDS);
  const [maxValue, startX, endX] = [
    1.1 * Math.max(...points.flat()) || 1,
    HISTORY_SECONDS - points.length,
    HISTORY_SECONDS - 1,
  ];
  const [rates, allowedRates] = [0, 1].map((column) =>
    points.map((point, index) => `${startX + index},${(HEIGHT * (1 - point[column] / maxValue)).toFixed(1)}`).join(" "),
  );
  const shapes = points.length > 0 && [
    path({ class: "area", d: `M${startX},${HEIGHT} ${rates} ${endX},${HEIGHT}Z` }),
    path({ class: "rate", d: `M${rates}` }),
    path({ class: "allowed", d: `M${allowedRates}` }),
  ];
  return renderChart(renderCanvas(endX, "The rate and the allowed rate over one minute", shapes), "1 min ago", "now");
}

/**
 * Draws stacked columns on a time axis. The segment at index `i` has the class `series-i`.
 * @param {{start: number, end: number, values: number[], description: string}[]} columns In order of time
 * @param {(time: number) => string} formatTime @param {(value: number) => string} formatValue @param {string} description
 */
export function renderColumnChart(columns, formatTime, formatValue, description) {
  const [start, end, width] = [columns[0].start, columns[columns.length - 1].end, 1000];
  const maxValue = Math.max(...columns.map(({ values }) => values.reduce((sum, value) => sum + value, 0)));
  const gridLines = [0, HEIGHT / 2].map((y) => line({ class: "grid", x1: 0, x2: width, y1: y, y2: y }));
  const groups = columns.map((column) => {
    const [x, columnWidth] = [column.start - start, column.end - column.start].map(
      (duration) => (width * duration) / (end - start),
    );
    let y = HEIGHT;
    const segments = column.values.map((value, index) => {
      const height = (HEIGHT * value) / (maxValue || 1);
      y -= height;
      return rect({ class: `series-${index}`, x: x + 0.08 * columnWidth, width: 0.84 * columnWidth, y, height });
    });
    return g(
      title(column.description),
      rect({ class: "hover", x, width: columnWidth, y: 0, height: HEIGHT }),
      segments,
    );
  });
  return renderChart(
    renderCanvas(width, description, gridLines, groups),
    formatTime(start),
    formatTime(end),
    formatValue(maxValue),
  );
}

/** Draws a horizontal bar. It is decorative: the figure must be stated beside it. @param {Tone} tone @param {number} fraction */
export const renderBar = (tone, fraction) =>
  svg(
    { class: `bar ${tone}`, "aria-hidden": "true" },
    rect({ width: `${100 * Math.min(1, Math.max(0, fraction || 0))}%`, height: "100%" }),
  );
