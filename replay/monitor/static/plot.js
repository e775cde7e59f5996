// The Plotly figure. Its x axis counts bars, so closed hours take no width and a long gap takes little.

import { getElement } from "./dom.js";
import { formatBarTime, formatCount, formatTime, isIntraday, parseTime, toIsoTime } from "./format.js";
import { interpolate } from "./scale.js";
import { updateView, view } from "./view.js";

const MARGIN = { l: 4, r: 56, t: 6, b: 36 };
const LABEL = { rowCount: 3, rowHeight: 14, characterWidth: 6.4 };
const TICK_SPACING = 85;
const TICK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 240, 480];
const PRICE_FIELDS = ["open", "high", "low", "close"];

const chart = getElement("chart");
const getColor = (name) => getComputedStyle(chart).getPropertyValue(`--${name}`).trim();
// Plotly reads its labels as a subset of HTML.
const escapeHtml = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

/** Return each bar's position, the gaps' bands, and conversions between positions and times. */
function buildAxis({ bars, gaps, length_ms: lengthMs }) {
  const maxGapWidth = Math.max(3, Math.round(bars.length / 20));
  const gapsByIndex = new Map(gaps.map((gap) => [gap.after_index, gap]));
  const [times, positions, bands] = [bars.map((bar) => Date.parse(bar.ts)), [], []];
  let position = 0;
  for (const index of bars.keys()) {
    positions.push(position);
    const missing = gapsByIndex.get(index)?.missing ?? 0;
    const width = Math.min(missing, maxGapWidth);
    if (width)
      bands.push({ x0: position + 0.5, x1: position + width + 0.5, missing, isCollapsed: missing > width });
    position += width + 1;
  }
  return {
    positions,
    bands,
    toPosition: (time) => interpolate(times, positions, time, 1 / lengthMs),
    toTime: (x) => interpolate(positions, times, x, lengthMs),
  };
}

/** With `end`, the right edge stays at that time, so that bars appear as the as-of time moves. */
function computeRange(axis) {
  const zoom = view.zoom.split("~").map((time) => axis.toPosition(parseTime(time)));
  if (zoom.length === 2 && zoom[0] < zoom[1]) return zoom;
  const [last, end] = [axis.positions.at(-1) + 1, axis.toPosition(parseTime(view.end))];
  const right = end > last && end < 2 * last ? end : last;
  return [Math.min(-1, right - 20), right];
}

/** Assign each label to the first row in which it overlaps no other. Omit those that fit in none. */
function layOutLabels(labels, toPixel, plotWidth) {
  const rows = Array.from({ length: LABEL.rowCount }, () => []);
  return labels.flatMap(({ x, text, color }) => {
    const width = text.length * LABEL.characterWidth + 8;
    const left = Math.max(0, Math.min(toPixel(x) - width / 2, plotWidth - width));
    const row = rows.findIndex((spans) => spans.every(([from, to]) => left >= to || left + width <= from));
    if (row < 0) return [];
    rows[row].push([left, left + width]);
    const anchor = { xref: "paper", x: (left + width / 2) / plotWidth, xanchor: "center" };
    const height = { yref: "paper", y: 1, yanchor: "bottom", yshift: row * LABEL.rowHeight, borderpad: 0 };
    return {
      ...anchor,
      ...height,
      showarrow: false,
      text: escapeHtml(text),
      font: { color: getColor(color) },
    };
  });
}

function buildTicks(bars, { timeframe, length_ms: lengthMs }, minDistance, [left, right]) {
  const step = TICK_STEPS.find((candidate) => candidate >= minDistance) ?? minDistance;
  const ticks = [];
  for (const bar of bars) {
    const distance = bar.x - (ticks.at(-1)?.x ?? left - 0.65 * minDistance);
    const isRound = !isIntraday(timeframe) || Math.floor(Date.parse(bar.ts) / lengthMs) % step === 0;
    if (distance >= (isRound ? minDistance : minDistance + step) && bar.x < right) ticks.push(bar);
  }
  const ticktext = ticks.map(({ ts }, index) => {
    const [date, time] = formatBarTime(ts, timeframe).split(" ");
    if (isIntraday(timeframe) && ticks[index - 1]?.ts.startsWith(date)) return time;
    return time ? `${time}<br>${date}` : date;
  });
  return { tickvals: ticks.map((bar) => bar.x), ticktext, tickangle: 0 };
}

function buildMarkers(marks, type, symbol) {
  const selected = marks.filter((mark) => mark.type === type);
  return {
    type: "scatter",
    mode: "markers",
    x: selected.map((mark) => mark.x),
    y: selected.map((mark) => mark.y),
    hovertext: selected.map((mark) => escapeHtml(mark.text)),
    hoverinfo: "text",
    cliponaxis: false,
    // Rotated, a flag stands above its bar and points down at it.
    marker: { symbol, size: 11, color: getColor(type), standoff: 9, angle: type === "flag" ? 180 : 0 },
  };
}

function buildTraces(bars, marks, timeframe) {
  const getColumn = (field) => bars.map((bar) => bar[field]);
  const buildStyle = (name) => ({ line: { color: getColor(name), width: 1 }, fillcolor: getColor(name) });
  const hovertext = bars.map((bar) =>
    [
      formatBarTime(bar.ts, timeframe),
      ...[...PRICE_FIELDS, "volume"].map((field) => `${field} ${bar[field] ?? "unknown"}`),
      `known ${formatTime(bar.available_at)}, from ${bar.source}`,
    ]
      .map(escapeHtml)
      .join("<br>"),
  );
  const common = { x: getColumn("x"), hovertext, hoverinfo: "text" };
  const prices = Object.fromEntries(PRICE_FIELDS.map((field) => [field, getColumn(field)]));
  return [
    {
      ...common,
      ...prices,
      type: "candlestick",
      increasing: buildStyle("up"),
      decreasing: buildStyle("down"),
    },
    {
      ...common,
      type: "bar",
      y: getColumn("volume"),
      width: 0.8,
      yaxis: "y2",
      marker: { color: getColor("held") },
    },
    buildMarkers(marks, "flag", "triangle-up"),
    buildMarkers(marks, "revised", "diamond"),
  ];
}

export const clearPlot = () => Plotly.purge(chart);

/** Draw the bars of `data` that are within the view's zoom, and return their number. */
export function drawPlot(data, marks) {
  const axis = buildAxis(data);
  const range = computeRange(axis);
  const isVisible = ({ x }) => x >= range[0] && x <= range[1];
  const locateMark = (mark) => ({ ...mark, x: axis.toPosition(Date.parse(mark.ts)) });
  // Plotly fits the y axes to all the bars that it is given.
  const bars = data.bars.map((bar, index) => ({ ...bar, x: axis.positions[index] })).filter(isVisible);
  if (!bars.length) return 0;

  const exDates = marks.filter((mark) => mark.type === "corporate_action");
  const announcements = exDates
    .filter((mark) => mark.knownAt !== mark.ts)
    .map((mark) => ({ ts: mark.knownAt, text: `announced: ${mark.text}` }));
  const actionsByTime = Map.groupBy(
    [...exDates, ...announcements].map(locateMark).filter(isVisible),
    (mark) => mark.ts,
  );
  const actions = [...actionsByTime.values()].map(([{ x, text }, ...others]) => ({
    x,
    text: others.length ? `${text} and ${others.length} more` : text,
    color: "accent",
  }));
  const gapLabels = axis.bands
    .filter((band) => band.isCollapsed)
    .toSorted((a, b) => b.missing - a.missing)
    .map(({ x0, x1, missing }) => ({
      x: (x0 + x1) / 2,
      text: `${formatCount(missing)} missing`,
      color: "down",
    }))
    .filter(isVisible);
  const plotWidth = chart.clientWidth - MARGIN.l - MARGIN.r;
  const barWidth = plotWidth / (range[1] - range[0]);
  const annotations = layOutLabels(
    [...gapLabels.slice(0, 3), ...actions],
    (x) => (x - range[0]) * barWidth,
    plotWidth,
  );
  const labelHeight = Math.max(0, ...annotations.map((label) => label.yshift)) + LABEL.rowHeight;

  const fullHeight = { yref: "paper", y0: 0, y1: 1 };
  const bandStyle = {
    type: "rect",
    layer: "below",
    fillcolor: getColor("down"),
    opacity: 0.14,
    line: { width: 0 },
  };
  const lineStyle = { type: "line", line: { color: getColor("accent"), width: 1.5, dash: "dot" } };
  const grid = { gridcolor: getColor("line"), zeroline: false };
  const yAxis = { ...grid, side: "right", fixedrange: true, automargin: true };
  const layout = {
    width: chart.clientWidth,
    height: chart.clientHeight,
    margin: { ...MARGIN, t: MARGIN.t + labelHeight },
    paper_bgcolor: getColor("card"),
    plot_bgcolor: getColor("card"),
    font: { color: getColor("muted"), family: "system-ui, sans-serif", size: 11 },
    showlegend: false,
    // On a touch screen, a drag scrolls the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      ...grid,
      ...buildTicks(bars, data, TICK_SPACING / barWidth, range),
      type: "linear",
      anchor: "y2",
      range,
      rangeslider: { visible: false },
    },
    yaxis: { ...yAxis, domain: [0.2, 1], exponentformat: "none" },
    yaxis2: { ...yAxis, domain: [0, 0.14], nticks: 2 },
    shapes: [
      ...axis.bands.map(({ x0, x1 }) => ({ ...fullHeight, ...bandStyle, x0, x1 })),
      ...actions.map(({ x }) => ({ ...fullHeight, ...lineStyle, x0: x, x1: x })),
    ],
    annotations,
  };
  const traces = buildTraces(bars, marks.map(locateMark).filter(isVisible), data.timeframe);
  Plotly.react(chart, traces, layout, { displayModeBar: false, doubleClick: false, showTips: false });
  chart.removeAllListeners("plotly_relayout");
  chart.removeAllListeners("plotly_doubleclick");
  chart.on("plotly_doubleclick", () => updateView({ zoom: "" }));
  chart.on("plotly_relayout", () => {
    const times = chart.layout.xaxis.range.map((x) => toIsoTime(Math.round(axis.toTime(x))));
    updateView({ zoom: times.join("~") });
  });
  return bars.length;
}
