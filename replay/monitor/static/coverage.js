// Each series' coverage, and the list of the charted series' gaps.

import { showSeries } from "./chart.js";
import { createElement, createLink, getElement, setText, updateChildren } from "./dom.js";
import { formatBarTime, formatCount, formatQuantity, formatTime, isIntraday, toIsoTime } from "./format.js";
import { buildScale, createSpan } from "./scale.js";
import { formatInstrument } from "./stream.js";
import { updateView, view } from "./view.js";

export const INSTRUMENTS_PER_PAGE = 20;
export const GAPS_PER_PAGE = 50;

function formatGap({ start, end }, timeframe) {
  // `end` is the close of the last missing bar, which may be the next midnight.
  const lastDate = toIsoTime(Date.parse(end) - 1).slice(0, 10);
  return `${formatBarTime(start, timeframe)} to ${isIntraday(timeframe) ? formatBarTime(end, timeframe) : lastDate}`;
}

/** Connect the pager `id` to the view's `field`. Return a function that draws it for a number of pages. */
function bindPager(id, field) {
  const [previous, input, total, next] = getElement(id).children;
  let pageCount = Infinity;
  const goToPage = (page) => updateView({ [field]: Math.max(Math.min(page, pageCount), 1) });
  previous.onclick = () => goToPage(Number(view[field]) - 1);
  next.onclick = () => goToPage(Number(view[field]) + 1);
  input.onchange = () => goToPage(Number(input.value));
  return (count) => {
    pageCount = Math.max(count, 1);
    getElement(id).hidden = pageCount === 1 && view[field] === "1";
    // Unlike `disabled`, this leaves the keyboard focus on the button.
    previous.ariaDisabled = view[field] === "1";
    next.ariaDisabled = view[field] >= pageCount;
    setText(total, `of ${formatCount(pageCount)}`);
  };
}

const drawCoveragePager = bindPager("coverage-pager", "page");
const drawGapPager = bindPager("gap-pager", "gap_page");

export function drawGaps(data) {
  const items = (data?.rows ?? []).map((gap) =>
    createElement(
      "li",
      {},
      createLink(formatGap(gap, gap.timeframe), () => showSeries(gap, Date.parse(gap.end))),
      createElement("span", { className: "gap" }, `${formatCount(gap.missing)} missing`),
    ),
  );
  updateChildren(getElement("gap-list"), items);
  setText(getElement("gap-count"), data ? formatCount(data.total) : "");
  if (data) drawGapPager(Math.ceil(data.total / GAPS_PER_PAGE));
}

function createStrip(series, scale) {
  const createRange = (start, end, properties) =>
    createSpan(scale.toPosition(Date.parse(start)), scale.toPosition(Date.parse(end)), properties);
  const sources = series.sources.map(({ source, first_ts, last_ts }) =>
    createRange(first_ts, last_ts, { title: `${source}: ${formatTime(first_ts)} to ${formatTime(last_ts)}` }),
  );
  const gaps = (series.gaps ?? []).map((gap) =>
    createRange(gap.start, gap.end, {
      className: "gap",
      title: `${formatCount(gap.missing)} missing from ${formatGap(gap, series.timeframe)}`,
      onclick(event) {
        event.stopPropagation();
        showSeries(series, Date.parse(gap.end));
      },
    }),
  );
  const strip = createElement("div", { className: "strip" }, ...sources, ...gaps, ...scale.createHoles());
  if (series.timeframe) {
    strip.classList.add("chartable");
    strip.onclick = ({ clientX, currentTarget }) => {
      const box = currentTarget.getBoundingClientRect();
      showSeries(series, scale.toTime((clientX - box.left) / box.width));
    };
  }
  return strip;
}

function createSeriesRow(series, scale) {
  const { instrument, kind, timeframe, count, flags, missing } = series;
  const name = [kind, timeframe ?? ""].join(" ").trim();
  const showGaps = () => {
    showSeries(series);
    getElement("gaps-title").focus();
  };
  const ariaLabel = `List the gaps of ${instrument} ${name}: ${missing} missing`;
  const createNumberCell = (className, content) =>
    createElement("td", { className: `number ${className}` }, timeframe ? content : "");
  return createElement(
    "tr",
    {},
    createElement(
      "td",
      { title: instrument, className: instrument ? "" : "muted" },
      timeframe ? createLink(instrument, () => showSeries(series)) : formatInstrument(instrument),
    ),
    createElement("td", { title: name }, name),
    createElement("td", { className: "number" }, formatCount(count)),
    createNumberCell(flags ? "flag" : "muted", formatCount(flags ?? 0)),
    createNumberCell(
      "muted",
      missing ? createLink(formatCount(missing), showGaps, { className: "link gap", ariaLabel }) : "0",
    ),
    createElement("td", {}, createStrip(series, scale)),
  );
}

const createEmptyRow = (instrument) =>
  createElement(
    "tr",
    {},
    createElement("td", { title: instrument }, instrument),
    createElement("td", { className: "muted", colSpan: 5 }, "nothing was known at this time"),
  );

export function drawCoverage(data) {
  const { instruments = [], series = [], ranges = [] } = data ?? {};
  const [scale, groups] = [buildScale(ranges), Map.groupBy(series, (row) => row.instrument)];
  const createRows = (instrument) => groups.get(instrument)?.map((row) => createSeriesRow(row, scale));
  const rows = instruments.flatMap((instrument) => createRows(instrument) ?? createEmptyRow(instrument));
  // Market-wide series belong to no instrument, so they precede the first page of the unfiltered list.
  if (view.page === "1" && !view.search.trim()) rows.unshift(...(createRows("") ?? []));
  updateChildren(getElement("series"), rows);
  const extent = rows.length && ranges.length ? [ranges[0][0], ranges.at(-1)[1]] : [];
  updateChildren(
    getElement("extent"),
    extent.map((time) => createElement("span", {}, formatTime(time))),
  );
  setText(getElement("matches"), data ? formatQuantity(data.total, "instrument") : "");
  if (data) drawCoveragePager(Math.ceil(data.total / INSTRUMENTS_PER_PAGE));
}
