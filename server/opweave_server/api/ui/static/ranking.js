// Labels or texts with their scores, as bars.

import { h, muted } from "./dom.js";

const PALETTE = [
  [79, 91, 213], [217, 119, 6], [11, 143, 132], [201, 61, 138], [22, 122, 70],
  [201, 47, 58], [8, 126, 184], [135, 74, 204], [122, 122, 20], [140, 86, 58],
];

/** The red, green and blue of the nth class. White text is readable on each. */
export const levelsOf = (index) => PALETTE[index % PALETTE.length];

export const colourOf = (index) => `rgb(${levelsOf(index).join(" ")})`;

/** A function that gives each label the next colour, and always the same one. */
export function labelColours() {
  const seen = [];
  return (label) => colourOf(seen.includes(label) ? seen.indexOf(label) : seen.push(label) - 1);
}

/** Each item has a label and a score, and perhaps a colour and the score's text. A full bar is 1, or the highest. */
export function ranking(items) {
  const scores = items.map((item) => item.score);
  const [lowest, highest] = [Math.min(0, ...scores), Math.max(1, ...scores)];
  const row = ({ score, label, colour, text }) => {
    const style = { width: `${(100 * (score - lowest)) / (highest - lowest)}%`, color: colour };
    const bar = h("span", { class: "shares" }, h("i", { class: "indigo", style }));
    const isWhole = scores.every(Number.isInteger);
    return h("li", {}, h("span", {}, label), bar, muted(text ?? score?.toFixed(isWhole ? 0 : 4) ?? "NaN"));
  };
  return h("ol", { class: "classes" }, items.map(row));
}
