// What a loaded model is: its tensors, whether it batches, and where its ops run.

import { card, choice, fill, h, modelLink, muted, shapeText, shares, sum, swatch, table } from "./dom.js";
import { requestForm } from "./form.js";

const PLACES = { onnxruntime: ["onnxruntime", "indigo"], numpy: ["NumPy", "amber"], c: ["C", "teal"] };

export function modelDetails(name, { versions }) {
  const body = h("div", { class: "columns" });
  const show = (version) => {
    const facts = h("div", { class: "stack" }, task(version), tensors(version), batching(version), ops(version));
    fill(body, facts, requestForm(name, version, version === versions[0]));
  };
  show(versions[0]);
  const names = versions.map(({ version }) => `Version ${version}`);
  return [names.length > 1 && choice("Version", names, (chosen) => show(versions[names.indexOf(chosen)])), body];
}

function task({ task }) {
  return task && card("Task", null, h("p", {}, task));
}

function tensors({ inputs, outputs, text, format }) {
  const row = (side, { name, datatype, shape, any_rank, optional, labels, parameters }, note) => {
    const brief = (values) => ([values].flat(Infinity).length > 1 ? "per channel" : +Number(values).toPrecision(6));
    const remarks = [
      note,
      optional && "optional",
      parameters && `scale ${brief(parameters.scale)}, zero point ${brief(parameters.zero_point)}`,
      labels.length && `${labels.length} labels`,
    ];
    const named = [h("code", {}, name), h("small", { class: "muted" }, remarks.filter(Boolean).join(", "))];
    const cells = [named, muted(side), h("code", {}, datatype), h("code", {}, any_rank ? "any" : shapeText(shape))];
    return h("tr", {}, cells.map((cell) => h("td", {}, cell)));
  };
  const rows = [
    inputs.map((port) => row("input", port)),
    text && row("input", text, "in place of the others"),
    outputs.map((port) => row("output", port)),
  ];
  return card("Tensors", muted(format), table(["Name", "Side", "Type", "Shape"], rows));
}

function batching({ batching, max_batch_size }) {
  const [, verdict, reason] = batching.match(/^(?:(yes|no): )?(.*)$/s);
  const words = verdict === "no" ? "off" : max_batch_size ? `up to ${max_batch_size} rows` : "on";
  const pill = verdict && h("span", { class: `pill ${verdict === "yes" ? "good" : ""}` }, words);
  return card("Batching", pill, h("p", {}, verdict && { yes: "Yes: ", no: "No: " }[verdict], `${reason}.`));
}

function ops({ ops, steps }) {
  if (steps.length) {
    return card("Steps", null, h("ul", {}, steps.map((step) => h("li", {}, h("a", { href: modelLink(step) }, step)))));
  }
  if (!ops.length) return null;
  const parts = Object.entries(PLACES).map(([runs, [name, colour]]) => {
    const own = ops.filter((op) => op.runs === runs);
    const value = sum(own.map((op) => op.count));
    return { name, colour, value, text: `${value}`, own };
  });
  const chip = ({ name, count }) => h("li", {}, h("code", {}, name), count > 1 && muted(` ×${count}`));
  const group = ({ name, colour, own }) => [
    h("h3", {}, swatch(colour), name),
    h("ul", { class: "chips", "aria-label": `Ops in ${name}` }, own.map(chip)),
  ];
  return card("Where the ops run", null, shares(parts), parts.filter((part) => part.value).map(group));
}
