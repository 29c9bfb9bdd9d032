// Reads typed values and shapes.

import { product } from "./dom.js";

/** Numbers stay text, since JavaScript's own would round a large integer. The server names what is no number. */
function asJson(word) {
  if (/^(-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|true|false)$/i.test(word)) return word.toLowerCase();
  return Number.isFinite(Number(word)) ? String(Number(word)) : JSON.stringify(word);
}

/** Each value as a JSON text. */
export function valuesOf(text, isText) {
  if (isText) return text.replace(/\n$/, "").split("\n").map((line) => JSON.stringify(line));
  return text.split(/[\s,;[\]]+/).filter(Boolean).map(asJson);
}

export const sizesOf = (text) => text.split(/[\s,x×[\]]+/).filter(Boolean).map(Number);

function nestingOf(text) {
  const sizes = [];
  try {
    for (let list = JSON.parse(text); Array.isArray(list); list = list[0]) sizes.push(list.length);
  } catch {
    // Then it is just values.
  }
  return sizes;
}

/** The shape that typed values should have, from the port's own and from the sizes that are in the form. */
export function shapeFor(text, port, sizes) {
  const isText = port.datatype === "BYTES";
  const count = valuesOf(text, isText).length;
  const nested = isText ? [] : nestingOf(text);
  const fits = (shape) =>
    port.any_rank ||
    (shape.length === port.shape.length && port.shape.every((size, axis) => size < 0 || size === shape[axis]));
  // A list may leave out leading axes of size 1.
  const padded = [...Array(Math.max(0, port.shape.length - nested.length)).fill(1), ...nested];
  if (nested.length && fits(padded)) return padded;
  const base = fits(sizes) ? sizes : port.shape.map(Math.abs);
  if (product(base) === count || (count <= 1 && !isText)) return base;
  if (port.any_rank) return [count];
  // The last free axis takes up the values. If they do not divide, the other free axes give way.
  const free = port.shape.lastIndexOf(-1);
  const settled = (shape) => shape.with(free, count / product(shape.with(free, 1)));
  const options = free < 0 ? [] : [settled(base), settled(port.shape.map(Math.abs))];
  return options.find((shape) => shape.every(Number.isInteger)) ?? base;
}
