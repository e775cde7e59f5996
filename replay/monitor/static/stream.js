// The stream's last events.

import { createElement, getElement, updateChildren } from "./dom.js";
import { formatAction, formatBarTime, formatQuantity, isIntraday } from "./format.js";

const COMMON_FIELDS = ["kind", "available_at", "instrument", "ts", "source", "revision", "retracted"];
const COLORED_KINDS = ["flag", "corporate_action"];

export const formatInstrument = (instrument) => instrument || "market-wide";

function formatBar(event) {
  const isSameDay = isIntraday(event.timeframe) && event.available_at.startsWith(event.ts.slice(0, 10));
  return `${event.timeframe} ${formatBarTime(event.ts, event.timeframe).slice(isSameDay ? 11 : 0)}`;
}

const formatOptional = (prefix, value) => (value == null ? "" : `${prefix}${value}`);
const formatSide = (side, price, size) =>
  price == null ? `no ${side}` : `${side} ${price}${formatOptional("\u00a0×\u00a0", size)}`;

function formatBook({ is_snapshot, bid_prices: bids, ask_prices: asks }) {
  if (is_snapshot && !bids.length && !asks.length) return "gap: invalid until the next snapshot";
  const levels = `${formatQuantity(bids.length, "bid")}, ${formatQuantity(asks.length, "ask")}`;
  return `${is_snapshot ? "snapshot" : "update"}: ${levels}`;
}

/** Round to 15 significant digits, so that 4.1000000000000005 reads 4.1. The row's tooltip is exact. */
const roundFloat = (value) =>
  typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(15)) : value;

function formatDetails(exactEvent) {
  const event = Object.fromEntries(
    Object.entries(exactEvent).map(([name, value]) => [name, roundFloat(value)]),
  );
  switch (event.kind) {
    case "bar":
      return `${formatBar(event)} close ${event.close}`;
    case "flag":
      return `${formatBar(event)} ${event.check}`;
    case "trade":
      return `${event.size} at ${event.price}`;
    case "quote":
      return `${formatSide("bid", event.bid, event.bid_size)}, ${formatSide("ask", event.ask, event.ask_size)}`;
    case "book":
      return formatBook(event);
    case "mark_price":
      return `${event.price}${formatOptional(", index ", event.index_price)}`;
    case "open_interest":
      return `${event.quantity}${formatOptional(", value ", event.value)}`;
    case "corporate_action":
      return `${formatAction(event)} on ${formatBarTime(event.ts)}`;
    default:
      return Object.entries(event)
        .filter(([field, value]) => value !== null && !COMMON_FIELDS.includes(field))
        .map((entry) => entry.join(" "))
        .join(", ");
  }
}

export function drawStream(data) {
  const rows = (data?.rows ?? []).toReversed().flatMap((event, index, events) => {
    const day = event.available_at.slice(0, 10);
    const change = event.retracted ? "retracted: " : event.revision ? "corrected: " : "";
    const row = createElement(
      "tr",
      {
        className: change ? "revised" : COLORED_KINDS.includes(event.kind) ? event.kind : "",
        title: JSON.stringify(event, null, 1).slice(0, 1000),
      },
      createElement("td", { className: "muted" }, event.available_at.slice(11, 19)),
      createElement("td", { className: event.instrument ? "" : "muted" }, formatInstrument(event.instrument)),
      createElement("td", {}, event.kind === "corporate_action" ? "action" : event.kind),
      createElement("td", {}, createElement("div", {}, change + formatDetails(event))),
    );
    const isNewDay = !events[index - 1]?.available_at.startsWith(day);
    return isNewDay ? [createElement("tr", {}, createElement("th", { colSpan: 4 }, day)), row] : [row];
  });
  if (data && !rows.length) {
    rows.push(createElement("tr", {}, createElement("th", {}, "No events were known at this time.")));
  }
  updateChildren(getElement("events"), rows);
}
