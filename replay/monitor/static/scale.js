// Piecewise-linear scales between time and position, in which a long hole takes little width.

import { createElement } from "./dom.js";
import { formatTime, toIsoTime } from "./format.js";

const HOLE_WIDTH = 0.03;
const MIN_RANGE_WIDTH = 0.15;

/** Map `value` from the ascending `inputs` to `outputs`. Beyond their ends, the gradient is `slope`. */
export function interpolate(inputs, outputs, value, slope = 0) {
  const next = inputs.findIndex((input) => input > value);
  const index = next < 0 ? inputs.length - 1 : Math.max(next - 1, 0);
  const gradient = next > 0 ? (outputs[next] - outputs[index]) / (inputs[next] - inputs[index]) : slope;
  return outputs[index] + (value - inputs[index]) * gradient;
}

/** Return a scale from 0 to 1 over the `ranges` of time that have events. A short range is widened. */
export function buildScale(ranges) {
  const bounds = ranges.map((range) => range.map(Date.parse));
  const totalMs = bounds.reduce((sum, [start, end]) => sum + end - start, 0);
  const offsets = [];
  for (const [start, end] of bounds) {
    const offset = offsets.length ? offsets.at(-1) + HOLE_WIDTH : 0;
    const width = end > start ? Math.max((end - start) / totalMs, MIN_RANGE_WIDTH) : HOLE_WIDTH;
    offsets.push(offset, offset + width);
  }
  const [times, positions] = [bounds.flat(), offsets.map((offset) => offset / offsets.at(-1))];
  return {
    toPosition: (time) => interpolate(times, positions, time),
    toTime: (position) => interpolate(positions, times, position),
    /** Return an element for each collapsed hole, positioned within its parent. */
    createHoles: () =>
      bounds.slice(1).map(([end], index) => {
        const [from, to] = [bounds[index][1], end].map((time) => formatTime(toIsoTime(time)));
        const title = `Collapsed: from ${from} to ${to}`;
        return createSpan(positions[2 * index + 1], positions[2 * index + 2], { className: "hole", title });
      }),
  };
}

/** Return an element from the position `start` to `end`, both between 0 and 1. */
export function createSpan(start, end, properties) {
  const element = createElement("i", properties);
  element.style.left = `min(${(100 * start).toFixed(2)}%, 100% - 4px)`;
  element.style.width = `${(100 * (end - start)).toFixed(2)}%`;
  return element;
}
