// A panel loads one API response, and shows it only while it matches the view.

import { getElement, setText } from "./dom.js";

/** How long a superseded response may stay, dimmed. Without it, a drag of the slider would flicker. */
const GRACE_MS = 400;
const RETRY_INTERVAL_MS = 1000;
const FIRST_TIMEOUT_MS = 10_000;
/** A panel that follows the recorder waits this many times as long as its last request took. */
const REFRESH_BACKOFF = 4;

/** An integer above 2^53 stays text, so that it is not rounded. */
const keepLargeIntegers = (key, value, context) =>
  Number.isInteger(value) && /^-?\d{16,}$/.test(context?.source) ? context.source : value;

/** Return the response's JSON. A thrown error has `httpStatus` if the server responded. */
export async function fetchJson(path, parameters, timeoutMs, signal) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== ""));
  const timeout = AbortSignal.timeout(timeoutMs);
  let response, text;
  try {
    response = await fetch(`api/${path}?${query}`, {
      cache: "no-store",
      signal: AbortSignal.any([timeout, ...(signal ? [signal] : [])]),
    });
    text = await response.text();
  } catch {
    const cause = timeout.aborted ? `did not respond in ${timeoutMs / 1000} s` : "cannot be reached";
    throw Object.assign(new Error(`The server ${cause}`), { isTimeout: timeout.aborted });
  }
  if (response.ok) return JSON.parse(text, keepLargeIntegers);
  const isJson = response.headers.get("Content-Type") === "application/json";
  const message = isJson ? JSON.parse(text).error : `The server responded with HTTP ${response.status}`;
  throw Object.assign(new Error(message), { httpStatus: response.status });
}

export class Panel {
  #element;
  #options;
  #pending = null;
  #loaded = null;
  #failure = null;
  #drawn = {};
  #supersededAt = null;
  #timeoutMs = FIRST_TIMEOUT_MS;

  /**
   * `getQuery()` returns the parameters of `path` for the view, or null if there is nothing to load.
   * `draw(data)` shows a response, or clears the panel for null. `getDrawKey()` returns its other inputs.
   * `onLoad(data)` receives each response that matches the view, and `onSettle()` ends each request.
   */
  constructor(id, options) {
    this.#element = getElement(id);
    this.#options = options;
  }

  #buildKey(lake) {
    return JSON.stringify([lake?.id, this.#options.getQuery()]);
  }

  /** Take one step towards the view. `lake` is null if unreadable, or `{id, version, eventCount, isOffline}`. */
  render(lake) {
    const [key, now] = [this.#buildKey(lake), performance.now()];
    const isCurrent = (request) =>
      request?.key === key && request.version === lake.version && request.eventCount === lake.eventCount;
    if (this.#failure?.key !== key) this.#failure = null;
    if (this.#pending && this.#pending.key !== key && now - this.#pending.startedAt > GRACE_MS) {
      this.#pending.controller.abort();
      this.#pending = null;
    }
    this.#supersededAt = this.#loaded && this.#loaded.key !== key ? (this.#supersededAt ?? now) : null;
    if (!lake || this.#failure || now - (this.#supersededAt ?? now) > GRACE_MS) this.#loaded = null;

    const query = lake && this.#options.getQuery();
    const isMatching = this.#loaded?.key === key;
    const isSameVersion = isMatching && this.#loaded.version === lake.version;
    const isRefused = this.#failure?.error.httpStatus === 400;
    const isDue = this.#failure
      ? now >= this.#failure.endedAt + RETRY_INTERVAL_MS && !(isRefused && isCurrent(this.#failure))
      : !isSameVersion || (!isCurrent(this.#loaded) && now >= this.#loaded.refreshAt);
    if (query && isDue && !this.#pending) this.#load(key, query, lake);

    const [data, drawKey] = [this.#loaded?.data ?? null, this.#options.getDrawKey?.()];
    if (data !== this.#drawn.data || drawKey !== this.#drawn.drawKey) {
      this.#drawn = { data, drawKey };
      this.#options.draw(data);
    }
    const isBusy = Boolean(query) && !isSameVersion && !isRefused;
    let notice = !isBusy ? "" : isMatching ? `Updating to version ${lake.version}…` : "Loading…";
    if (this.#failure) notice = this.#failure.error.message + (isRefused ? "" : ". Retrying…");
    else if (lake?.isOffline && data && !isBusy) notice = "May be out of date";
    this.#element.ariaBusy = isBusy;
    this.#element.classList.toggle("outdated", Boolean(notice));
    this.#element.classList.toggle("failed", Boolean(this.#failure));
    setText(this.#element.querySelector(".notice"), notice);
  }

  async #load(key, query, lake) {
    const [controller, startedAt] = [new AbortController(), performance.now()];
    const request = (this.#pending = { ...lake, key, controller, startedAt });
    try {
      const data = await fetchJson(this.#options.path, query, this.#timeoutMs, controller.signal);
      if (request !== this.#pending) return;
      const endedAt = performance.now();
      if (key === this.#buildKey(lake)) {
        this.#options.onLoad?.(data);
        request.key = this.#buildKey(lake);
      }
      this.#loaded = { ...request, data, refreshAt: endedAt + REFRESH_BACKOFF * (endedAt - startedAt) };
      this.#failure = this.#supersededAt = null;
    } catch (error) {
      if (request !== this.#pending) return;
      // A scan of a large lake may need longer, and must succeed eventually.
      if (error.isTimeout) this.#timeoutMs *= 2;
      this.#failure = { ...request, error, endedAt: performance.now() };
    }
    this.#pending = null;
    this.#options.onSettle();
  }
}
