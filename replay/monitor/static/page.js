// The controls and the render loop. A control only changes the view; `renderPage` makes the panels match it.

import { drawChart } from "./chart.js";
import { GAPS_PER_PAGE, INSTRUMENTS_PER_PAGE, drawCoverage, drawGaps } from "./coverage.js";
import { getElement, setOptions, setText, updateChildren } from "./dom.js";
import { formatCount, formatQuantity, formatTime, parseTime, parseTimeframe, toIsoTime } from "./format.js";
import { Panel, fetchJson } from "./panel.js";
import { buildScale } from "./scale.js";
import { drawStream } from "./stream.js";
import { completeView, syncUrl, updateView, view, viewEvents } from "./view.js";

const RENDER_INTERVAL_MS = 200;
const STATUS_INTERVAL_MS = 1000;
const STATUS_TIMEOUT_MS = 4000;
const BAR_LIMITS = ["60", "120", "500", "2000"];

const slider = getElement("slider");
const darkMode = matchMedia("(prefers-color-scheme: dark)");
/** The last response of `/api/status`, or null if the lake cannot be read. */
let status = null;
let statusError = null;
/** The as-of time that the slider last produced. */
let sliderTime = null;
/** The instrument and timeframe that the server last confirmed as having bars. */
let chartedSeries = null;

const buildPageQuery = (page, size) => ({ offset: (page - 1) * size, limit: size });
const getAsOfMs = () => (view.as_of === "now" ? Date.parse(status?.last) : parseTime(view.as_of));

const panels = Object.entries({
  candles: {
    path: "chart",
    getQuery() {
      const { as_of, instrument, timeframe, end, limit } = view;
      return { as_of, instrument, timeframe, end, limit };
    },
    onLoad({ instrument, timeframe, timeframes }) {
      chartedSeries = timeframes.includes(timeframe) ? { instrument, timeframe } : null;
      completeView({ instrument, timeframe });
    },
    getDrawKey: () => [view.zoom, view.timeframe, darkMode.matches, getElement("chart").clientWidth].join(),
    draw: drawChart,
  },
  gaps: {
    path: "gaps",
    getQuery() {
      const { as_of, instrument, timeframe } = view;
      if (chartedSeries?.instrument !== instrument || chartedSeries.timeframe !== timeframe) return null;
      return { as_of, instrument, timeframe, ...buildPageQuery(view.gap_page, GAPS_PER_PAGE) };
    },
    draw: drawGaps,
  },
  stream: { path: "events", getQuery: () => ({ as_of: view.as_of }), draw: drawStream },
  coverage: {
    path: "coverage",
    getQuery: () => ({
      as_of: view.as_of,
      search: view.search,
      ...buildPageQuery(view.page, INSTRUMENTS_PER_PAGE),
    }),
    draw: drawCoverage,
  },
}).map(([id, options]) => new Panel(id, { ...options, onSettle: renderPage }));

function drawControls() {
  for (const input of document.querySelectorAll("input[name]")) {
    if (input.value !== view[input.name]) input.value = view[input.name];
  }
  setOptions(getElement("limit"), BAR_LIMITS, view.limit, (limit) => formatQuantity(Number(limit), "bar"));
  setText(getElement("name"), view.instrument || "Chart");
  document.title = [view.instrument, view.as_of, "pit-replay"].filter(Boolean).join(" · ");
  getElement("now").ariaPressed = view.as_of === "now" && !view.end && !view.zoom;
  getElement("reset-zoom").hidden = !view.zoom;
}

function drawSlider() {
  const [ranges, asOfMs] = [status?.ranges ?? [], getAsOfMs()];
  const scale = buildScale(ranges);
  slider.disabled = !ranges.length;
  slider.classList.toggle("unknown", Number.isNaN(asOfMs));
  slider.ariaValueText = view.as_of;
  if (view.as_of === "now") slider.value = slider.max;
  // Times are rounded, so converting the slider's own time back could undo a step of an arrow key.
  else if (view.as_of !== sliderTime || document.activeElement !== slider) {
    slider.value = Math.min(scale.toPosition(asOfMs) * slider.max, slider.max - 1);
  }
  updateChildren(getElement("holes"), scale.createHoles());
  setText(getElement("first"), formatTime(status?.first ?? ""));
  setText(getElement("last"), formatTime(status?.last ?? ""));
  const canStep = Number.isFinite(asOfMs);
  for (const id of ["earlier", "later"]) getElement(id).ariaDisabled = !canStep;
}

function describeRecorder() {
  if (statusError)
    return ["stopped", statusError.httpStatus === 503 ? "lake unavailable" : "server unavailable"];
  if (!status) return ["", "connecting"];
  const rate = Object.values(status.rates).reduce((sum, value) => sum + value, 0);
  const texts = {
    none: "not recording",
    live: `recording · ${formatCount(Math.round(rate))} events/s`,
    stopped: `recorder stopped ${formatCount(Math.round(status.seconds_since_seal))} s ago`,
  };
  return [status.recorder, texts[status.recorder]];
}

function drawHeader() {
  const [state, text] = describeRecorder();
  const summary = status && [
    `${status.pinned ? "pinned to " : ""}version ${status.version}`,
    formatQuantity(status.events, "event"),
    formatQuantity(status.files, "file"),
    `${(status.bytes / 1e6).toFixed(1)} MB`,
  ];
  setText(getElement("summary"), summary?.join(" · ") ?? "");
  setText(getElement("recorder"), text);
  setText(getElement("error"), statusError ? `${statusError.message}. Retrying…` : "");
  getElement("recorder").className = `badge ${state}`;
  getElement("simulated").hidden = !status?.simulated;
}

function renderPage() {
  drawHeader();
  drawSlider();
  const lake = status && {
    id: status.lake_id,
    version: status.version,
    // The recorder cannot change what was known before its last event. A new version can.
    eventCount: getAsOfMs() < Date.parse(status.last) ? null : status.events,
    isOffline: Boolean(statusError),
  };
  for (const panel of panels) panel.render(lake);
}

async function pollStatus() {
  if (!status || !document.hidden) {
    try {
      [status, statusError] = [await fetchJson("status", {}, STATUS_TIMEOUT_MS), null];
    } catch (error) {
      statusError = error;
      if (error.httpStatus === 503) status = null;
    }
  }
  setTimeout(pollStatus, STATUS_INTERVAL_MS);
  renderPage();
}

function stepAsOf(direction) {
  const time = getAsOfMs() + direction * (parseTimeframe(view.timeframe) || 60e3);
  if (Number.isFinite(time)) updateView({ as_of: toIsoTime(time) });
}

slider.oninput = () => {
  const time = buildScale(status.ranges).toTime(slider.value / slider.max);
  sliderTime = slider.value === slider.max ? "now" : toIsoTime(Math.ceil(time / 1000) * 1000);
  updateView({ as_of: sliderTime }, "slider");
};
getElement("as-of").onchange = ({ target }) =>
  updateView({ as_of: target.value.trim().replace(/^(now)?$/i, "now") });
getElement("now").onclick = () => updateView({ as_of: "now", end: "", zoom: "" });
getElement("earlier").onclick = () => stepAsOf(-1);
getElement("later").onclick = () => stepAsOf(1);
getElement("timeframe").onchange = ({ target }) =>
  updateView({ timeframe: target.value, zoom: "", gap_page: 1 });
getElement("limit").onchange = ({ target }) => updateView({ limit: target.value, zoom: "" });
getElement("end").onchange = ({ target }) => updateView({ end: target.value.trim(), zoom: "" });
getElement("reset-zoom").onclick = () => updateView({ zoom: "" });
getElement("search").oninput = ({ target }) => updateView({ search: target.value, page: 1 }, "search");

viewEvents.addEventListener("change", () => {
  drawControls();
  queueMicrotask(renderPage);
});
setInterval(() => {
  syncUrl();
  renderPage();
}, RENDER_INTERVAL_MS);
drawControls();
pollStatus();
