// The view: the one state object behind every control. The URL mirrors it, so Back, Forward and links work.

const DEFAULTS = {
  as_of: "now",
  instrument: "",
  timeframe: "",
  end: "",
  limit: "120",
  zoom: "",
  gap_page: "1",
  search: "",
  page: "1",
};
const MAXIMUMS = { limit: 2000, gap_page: 1e9, page: 1e9 };
const GESTURE_TIMEOUT_MS = 1000;

export const view = {};
/** Dispatches `change` after each change of `view`. */
export const viewEvents = new EventTarget();
let lastGesture = {};

function assignView(values) {
  Object.assign(view, values);
  for (const [name, maximum] of Object.entries(MAXIMUMS)) {
    if (!/^[1-9]\d*$/.test(view[name])) view[name] = DEFAULTS[name];
    view[name] = String(Math.min(view[name], maximum));
  }
  viewEvents.dispatchEvent(new Event("change"));
}

function readUrl() {
  const parameters = new URLSearchParams(location.search);
  const entries = Object.entries(DEFAULTS).map(([name, value]) => [name, parameters.get(name) || value]);
  lastGesture = {};
  assignView(Object.fromEntries(entries));
}

function buildUrl() {
  const url = new URL(location);
  url.search = new URLSearchParams(Object.entries(view).filter(([name, value]) => value !== DEFAULTS[name]));
  return url.href;
}

/** Write `view` to the current history entry. */
export function syncUrl() {
  if (buildUrl() !== location.href) history.replaceState(null, "", buildUrl());
}

/** Change the view in a new history entry. Consecutive changes of one `gesture`, as in a drag, share one. */
export function updateView(values, gesture) {
  const now = performance.now();
  const isSameGesture =
    gesture && gesture === lastGesture.name && now - lastGesture.time < GESTURE_TIMEOUT_MS;
  lastGesture = { name: gesture, time: now };
  // Browsers limit the rate of history writes, so the render loop writes the rest of a gesture.
  if (!isSameGesture) syncUrl();
  assignView(values);
  if (!isSameGesture && buildUrl() !== location.href) history.pushState(null, "", buildUrl());
}

/** Store values that the server chose for empty fields, without a new history entry. */
export function completeView(values) {
  if (Object.entries(values).every(([name, value]) => view[name] === value)) return;
  assignView(values);
  syncUrl();
}

addEventListener("popstate", readUrl);
readUrl();
