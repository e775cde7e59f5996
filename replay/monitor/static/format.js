// Times and numbers as text. All times are UTC.

const UNIT_MS = { s: 1e3, m: 60e3, h: 3600e3, d: 86400e3, w: 7 * 86400e3, mo: 31 * 86400e3 };

export const formatCount = (count) => count.toLocaleString("en-US");
export const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const toIsoTime = (ms) => new Date(ms).toISOString().replace(".000Z", "Z");
export const formatTime = (time) => time.slice(0, 19).replace("T", " ");
export const isIntraday = (timeframe) => /[smh]$/.test(timeframe ?? "");

/** East of UTC a session starts on the previous UTC date, so that date is never shown without its time. */
export function formatBarTime(ts, timeframe) {
  const isDate = !isIntraday(timeframe) && ts.slice(11, 16) < "10:00";
  return formatTime(ts).slice(0, isDate ? 10 : timeframe?.endsWith("s") ? 19 : 16);
}

export const formatAction = (action) =>
  action.action === "split" ? `split ${action.ratio} for 1` : `${action.action} ${action.amount}`;

/** Return the length in milliseconds of a canonical `timeframe`, or NaN. */
export function parseTimeframe(timeframe) {
  const [, count, unit] = timeframe.match(/^(\d+)(\D+)$/) ?? [];
  return count * UNIT_MS[unit];
}

/** Return milliseconds for integer nanoseconds or ISO 8601 text (UTC without an offset), or NaN. */
export function parseTime(text) {
  if (/^\d{18,19}$/.test(text)) return Math.floor(text / 1e6);
  const pattern = /^(\d{4})-?(\d\d)-?(\d\d)(?:[T ](\d\d)(?::?(\d\d))?(?::?([\d.]+))?)?(Z|[+-]\d\d:?\d\d)?$/i;
  const [, year, month, day, hour = "00", minute = "00", second = "00", zone = "Z"] =
    text.match(pattern) ?? [];
  return year ? Date.parse(`${year}-${month}-${day}T${hour}:${minute}:${second}${zone}`) : NaN;
}
