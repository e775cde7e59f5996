// The chart panel: the candles, and the list of their flags, corrections and corporate actions.

import { createElement, createLink, getElement, setOptions, setText, updateChildren } from "./dom.js";
import { formatAction, formatBarTime, formatCount, formatTime, parseTimeframe, toIsoTime } from "./format.js";
import { clearPlot, drawPlot } from "./plot.js";
import { updateView, view } from "./view.js";

const MAX_LISTED_MARKS = 200;

/** Chart a series, around `time` in milliseconds if it is given. */
export function showSeries({ instrument, timeframe }, time) {
  const endMs = time + (parseTimeframe(timeframe) * view.limit) / 3;
  const end = time === undefined ? "" : toIsoTime(Math.round(endMs / 1000) * 1000);
  const isSameSeries = instrument === view.instrument && timeframe === view.timeframe;
  updateView({ instrument, timeframe, end, zoom: "", gap_page: isSameSeries ? view.gap_page : "1" });
  if (!getElement("candles").contains(document.activeElement))
    getElement("name").focus({ preventScroll: true });
  getElement("chart").scrollIntoView({ block: "nearest" });
}

function formatCorrection(previous, revision) {
  if (revision.retracted) return "retracted";
  const changes = ["open", "high", "low", "close", "volume"]
    .filter((field) => previous && previous[field] !== revision[field])
    .map((field) => `${field} ${previous[field]} → ${revision[field]}`);
  return `corrected${changes.length ? ": " : ""}${changes.join(", ")}`;
}

/** Return the marks. Each is at `ts`, with its price `y` and its availability `knownAt` if it has them. */
function buildMarks({ bars, revisions, actions }) {
  const flags = bars
    .filter((bar) => bar.flags.length)
    .map((bar) => ({ type: "flag", ts: bar.ts, y: bar.high, text: `flagged: ${bar.flags.join(", ")}` }));
  const lows = new Map(bars.map((bar) => [bar.ts, bar.low]));
  const corrections = revisions.flatMap((row, index) => {
    if (!row.revision) return [];
    const text = formatCorrection(revisions[index - 1]?.ts === row.ts ? revisions[index - 1] : null, row);
    return { type: "revised", ts: row.ts, y: lows.get(row.ts) ?? row.low, knownAt: row.available_at, text };
  });
  const announcements = actions.map((action) => ({
    type: "corporate_action",
    ts: action.ts,
    knownAt: action.available_at,
    text: formatAction(action),
  }));
  return [...flags, ...corrections, ...announcements];
}

function explainEmptyChart({ instrument, timeframe, timeframes, kinds, bars }) {
  if (!instrument) return "The lake has no instruments yet.";
  if (!timeframes.length) {
    const advice = kinds.includes("trade") ? " To build bars, run: ingest aggregate --timeframe 1m" : "";
    return `${instrument} has no bars, only events of kind ${kinds.join(", ")}.${advice}`;
  }
  if (!timeframes.includes(timeframe))
    return `${instrument} has no ${timeframe} bars. It has ${timeframes.join(", ")}.`;
  if (bars.length) return "The zoomed range has none of these bars. Reset the zoom to see them.";
  return `No bars ${view.end ? `before ${view.end} ` : ""}were known at this time.`;
}

const createMarkItem = (data, mark) =>
  createElement(
    "li",
    {},
    createLink(formatBarTime(mark.ts, mark.type === "corporate_action" ? "1d" : data.timeframe), () =>
      showSeries(data, Date.parse(mark.ts)),
    ),
    createElement("span", { className: mark.type }, mark.text),
    mark.knownAt
      ? createLink(`known ${formatTime(mark.knownAt)}`, () => updateView({ as_of: mark.knownAt }))
      : "",
  );

export function drawChart(data) {
  const marks = data ? buildMarks(data) : [];
  const barCount = data?.bars.length ? drawPlot(data, marks) : 0;
  if (!barCount) clearPlot();
  setText(getElement("chart-message"), data && !barCount ? explainEmptyChart(data) : "");
  setOptions(getElement("timeframe"), data?.timeframes ?? [], view.timeframe, (name) => name || "none");
  const listed = marks.toSorted((a, b) => Date.parse(b.ts) - Date.parse(a.ts)).slice(0, MAX_LISTED_MARKS);
  updateChildren(
    getElement("marks"),
    listed.map((mark) => createMarkItem(data, mark)),
  );
  const prefix = listed.length < marks.length ? `the last ${listed.length} of ` : "";
  setText(getElement("mark-count"), data ? prefix + formatCount(marks.length) : "");
}
