// Draws an output that is shaped like a picture.

import { h } from "./dom.js";
import { levelsOf } from "./ranking.js";

const LEAST_SIDE = 8;
const MOST_ASPECT = 8;
const MOST_CHANNELS = 256;
const MOST_CLASSES = 32;

function layoutOf(shape) {
  const sizes = shape.slice(Math.max(0, shape.findIndex((size) => size !== 1)));
  const [a, b, c] = sizes;
  const [last, first] = [{ height: a, width: b, depth: c ?? 1 }, { depth: a, height: b, width: c, planar: true }];
  // The channels are on the axis that has a colour's size, or else beside a square, or else on the shorter one.
  const isColour = (size) => [1, 3, 4].includes(size);
  const isLast = sizes.length === 2 || isColour(c) || (!isColour(a) && b !== c && (a === b || c < a));
  const layout = isLast ? last : first;
  const [short, long] = [layout.height, layout.width].sort((x, y) => x - y);
  const fits = short >= LEAST_SIDE && long <= MOST_ASPECT * short && layout.depth > 0 && layout.depth <= MOST_CHANNELS;
  return [2, 3].includes(sizes.length) && fits ? layout : null;
}

/** How values become colours: the words for it, and a function from a pixel's channels to its levels. */
function colouring(data, depth) {
  if (![1, 3, 4].includes(depth)) {
    return [`a colour for the highest of ${depth} channels`, (values) => levelsOf(values.indexOf(Math.max(...values)))];
  }
  const finite = data.filter(Number.isFinite);
  let [low, high] = [finite.reduce((a, b) => Math.min(a, b), 0), finite.reduce((a, b) => Math.max(a, b), 0)];
  if (depth === 1 && low === 0 && high > 1 && high < MOST_CLASSES && finite.every(Number.isInteger)) {
    return ["a colour for each value", ([value]) => levelsOf(value || 0)];
  }
  if (low === 0 && high <= 1) high = 1;
  else if (low === 0 && high >= MOST_CLASSES && high <= 255) high = 255;
  const level = (value) => (255 * (value - low)) / (high - low);
  const words = `${+low.toPrecision(3)} is black and ${+high.toPrecision(3)} is white`;
  return [words, (values) => [0, 1, 2].map((channel) => level(values[channel % depth]))];
}

/** Null if the tensor is not like a picture. */
export function tensorPicture(name, shape, data) {
  const layout = layoutOf(shape);
  if (!layout || !data.length) return null;
  const { height, width, depth, planar } = layout;
  const numbers = data.map(Number);
  const [words, levels] = colouring(numbers, depth);
  const [pixels, values] = [new ImageData(width, height), Array(depth)];
  pixels.data.fill(255);
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let at = 0; at < depth; at++) values[at] = numbers[planar ? at * width * height + pixel : pixel * depth + at];
    pixels.data.set(levels(values), 4 * pixel);
  }
  const canvas = h("canvas", { width, height, class: "coarse", role: "img", "aria-label": `${name} as a picture` });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return h("figure", {}, canvas, h("figcaption", { class: "muted" }, `${width}×${height}; ${words}.`));
}
