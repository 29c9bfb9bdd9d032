// Output tensors: their values, and their best classes or their picture where they look like one.

import { breakable, h, muted, shapeText, sum } from "./dom.js";
import { ranking } from "./ranking.js";
import { tensorPicture } from "./tensor_picture.js";

const MOST_VALUES_SHOWN = 200;
const BEST_CLASSES = 5;

export const outputViews = (outputs, ports) =>
  outputs.map((output) => outputView(output, ports.find((port) => port.name === output.name)?.labels ?? []));

export function outputView({ name, datatype, shape, data = [] }, labels = []) {
  const shown = data.slice(0, MOST_VALUES_SHOWN).map((value) => (datatype === "BYTES" ? JSON.stringify(value) : value));
  const width = shape.length > 1 && shape.at(-1) <= 16 ? shape.at(-1) : Infinity;
  const text = shown.map((value, at) => (!at ? "" : at % width ? ", " : "\n") + value).join("");
  const rest = data.length > shown.length ? ` … and ${data.length - shown.length} more` : "";
  const isRow = data.length > 1 && data.every(Number.isFinite);
  const addsUp = () => shape.at(-1) === data.length && data.every((p) => p >= 0) && Math.abs(sum(data) - 1) < 1e-3;
  const isScores = isRow && (labels.length === data.length || (datatype.includes("F") && addsUp()));
  const summary = isScores ? bestClasses(data, labels) : datatype !== "BYTES" && tensorPicture(name, shape, data);
  const title = h("div", {}, h("code", {}, breakable(name)), " ", muted(`${datatype} ${shapeText(shape)}`));
  const values = h("pre", { tabindex: 0 }, data.length ? text + rest : "empty");
  const folded = summary && [summary, h("details", {}, h("summary", {}, "Values"), values)];
  return h("div", { class: "output" }, title, folded || values);
}

function bestClasses(scores, labels) {
  const ranked = scores.map((score, at) => ({ score, label: labels[at] || `class ${at}` }));
  return ranking(ranked.sort((a, b) => b.score - a.score).slice(0, BEST_CLASSES));
}
