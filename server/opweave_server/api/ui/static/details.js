// What a loaded model is: its task, its tensors, whether it batches, and where its ops run.

import { askPage } from "./api.js";
import {
  breakable, byId, card, choice, fill, h, modelLink, muted, shapeText, shares, sum, swatch, table,
} from "./dom.js";
import { draft } from "./drafts.js";
import { requestForm } from "./form.js";

const PLACES = { onnxruntime: ["onnxruntime", "indigo"], numpy: ["NumPy", "amber"], c: ["C", "teal"] };
const OVERRIDE = 'parameters { key: "batching" value { string_value: "on" } }';
/** In the reason of a model whose first axis stays at 1. Its proof was made on a freed copy. */
const NOT_FREED = "stays so because";

/** The load of a model that is shown, or is being fetched. */
let shown = null;

/** Shows the form and the facts of a row of the poll. Null, or a model that does not serve, shows neither. */
export async function showModel(model) {
  const wanted = model?.versions.length ? JSON.stringify([model.name, model.revision]) : null;
  if (shown?.id === wanted) return;
  const own = (shown = { id: wanted });
  if (!wanted) return [byId("form"), byId("details")].forEach((part) => fill(part));
  const details = await askPage("model", { name: model.name }).then((reply) => reply.json()).catch(() => null);
  if (shown !== own) return;
  if (details?.versions.length) showVersions(model.name, details.versions);
  // The next poll asks again.
  else shown = null;
}

function showVersions(name, versions) {
  const names = versions.map(({ version }) => `Version ${version}`);
  const [form, picked] = [h("div"), draft(name, "version")];
  const show = (label) => {
    const version = versions[names.indexOf(label)];
    fill(form, requestForm(name, version, version === versions[0]));
    const stack = (...cards) => h("div", { class: "stack" }, cards);
    fill(byId("details"), stack(task(version), tensors(version)), stack(batching(version), ops(version)));
  };
  const first = names.includes(picked.label) ? picked.label : names[0];
  const focused = byId("form").contains(document.activeElement) && document.activeElement;
  const choose = (label) => show((picked.label = label));
  fill(byId("form"), names.length > 1 && choice("Version", names, first, choose), form);
  show(first);
  // The model was loaded again while somebody was in its form.
  const isSame = (control) => (control.ariaLabel ?? control.textContent) === (focused.ariaLabel ?? focused.textContent);
  if (focused) [...form.querySelectorAll(focused.tagName)].find(isSame)?.focus({ preventScroll: true });
}

/** The server's sentences have names between backticks. */
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));

function task({ task }) {
  if (!task) return null;
  const [, name, steps] = task.match(/^(?:(.*?): )?(.*)$/s);
  return card("Task", name && h("span", { class: "pill" }, name), h("p", { class: "sentence" }, withCode(`${steps}.`)));
}

function tensors({ inputs, outputs, shortcut, format }) {
  const row = (side, { name, datatype, shape, any_rank, optional, labels, parameters }, note) => {
    const brief = (values) => ([values].flat(Infinity).length > 1 ? "per channel" : +Number(values).toPrecision(6));
    const remarks = [
      note,
      optional && "optional",
      parameters && `scale ${brief(parameters.scale)}, zero point ${brief(parameters.zero_point)}`,
      labels.length && `${labels.length} labels`,
    ];
    const named = [h("code", {}, breakable(name)), h("small", { class: "muted" }, remarks.filter(Boolean).join(", "))];
    const cells = [named, muted(side), h("code", {}, datatype), h("code", {}, any_rank ? "any" : shapeText(shape))];
    return h("tr", {}, cells.map((cell) => h("td", {}, cell)));
  };
  const rows = [
    inputs.map((port) => row("input", port)),
    shortcut && row("input", shortcut, "in place of the others"),
    outputs.map((port) => row("output", port)),
  ];
  return card("Tensors", muted(format), table(["Name", "Side", "Type", "Shape"], rows));
}

function batching({ batching, max_batch_size, proof_stop }) {
  const [, verdict, reason] = batching.match(/^(?:(yes|no): )?(.*)$/s);
  const words = verdict === "no" ? "off" : max_batch_size ? `up to ${max_batch_size} rows` : "on";
  const pill = verdict && h("span", { class: `pill ${verdict === "yes" ? "good" : ""}` }, words);
  const isStopped = [proof_stop, NOT_FREED].some((words) => words && reason.includes(words));
  const advice = reason.includes("`batching`")
    ? [muted("To do so, add this line to its config.pbtxt:"), h("pre", { tabindex: 0 }, OVERRIDE)]
    : isStopped && muted("No setting overrides this, since a batch could change the answers.");
  const sentence = h("p", {}, verdict && { yes: "Yes: ", no: "No: " }[verdict], withCode(`${reason}.`));
  return card("Batching", pill, h("div", { class: "stack tight" }, sentence, verdict === "no" && advice));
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
