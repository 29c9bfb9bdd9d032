// The form that sends a request, and its answer.

import { call, modelPath } from "./api.js";
import { card, choice, duration, fill, h, muted, setText, shapeText, sum } from "./dom.js";
import { inputField } from "./fields.js";
import { SAVED_AS, buildRequest } from "./request.js";

const MOST_VALUES_SHOWN = 200;
const BEST_CLASSES = 5;
const ONE_STEP_SEQUENCE = '{"sequence_id": 1, "sequence_start": true, "sequence_end": true}';

export function requestForm(name, version, isHighest) {
  const path = `${modelPath(name)}${isHighest ? "" : `/versions/${version.version}`}/infer`;
  const fieldsOf = (ports) => ports.map((port) => inputField(port, version, update));
  const kinds = {
    ...(version.text && { Text: fieldsOf([version.text]) }),
    ...(version.picture && { Picture: fieldsOf([version.picture]) }),
    Tensors: fieldsOf(version.inputs),
  };
  let [fields, request] = [[], null];

  const inputs = h("div", { class: "stack" });
  const parameters = h("input", { "aria-label": "Parameters", placeholder: '{"priority": 1}', oninput: update });
  parameters.value = version.in_sequences ? ONE_STEP_SEQUENCE : "";
  const send = h("button", { class: "primary" }, "Send");
  const advice = h("span", { class: "muted advice", role: "status" });
  const answer = h("div", { class: "answer", "aria-live": "polite" });
  const command = h("pre", { class: "curl", tabindex: 0 });
  const save = h("button", { type: "button", onclick: () => download(request.toSave) }, `Save ${SAVED_AS}`);
  const copy = h("button", { type: "button", onclick: copyCommand }, "Copy");
  const title = h("div", { class: "title" }, h("h3", {}, "As curl"), h("span", {}, save, " ", copy));
  const curl = h("div", {}, title, command);

  function update() {
    try {
      const tensors = fields.map(({ port, read }) => ({ port, ...read() })).filter((tensor) => tensor.shape);
      request = buildRequest(path, tensors, checked(parameters.value.trim()));
      setText(command, request.curl);
      setText(advice, "");
    } catch (error) {
      request = null;
      setText(advice, error.message);
    }
    send.disabled = curl.hidden = !request;
    save.hidden = !request?.toSave;
    setText(copy, "Copy");
  }

  function showKind(kind) {
    fields = kinds[kind];
    fill(inputs, fields.map((field) => field.element));
    update();
  }

  function copyCommand() {
    // navigator.clipboard is missing where a page comes from another machine over plain HTTP.
    getSelection().selectAllChildren(command);
    if (document.execCommand("copy")) setText(copy, "Copied");
  }

  async function submit(event) {
    event.preventDefault();
    send.disabled = true;
    const began = performance.now();
    try {
      const reply = await call(path, request.options);
      fill(answer, replyView(reply, await reply.text(), performance.now() - began, version.outputs));
    } catch (error) {
      fill(answer, h("p", { class: "notice bad" }, `No answer: ${error.message}`));
    }
    send.disabled = !request;
  }

  showKind(Object.keys(kinds)[0]);
  const more = h("details", { open: version.in_sequences }, h("summary", {}, "Parameters"), parameters);
  const actions = h("div", { class: "inline" }, send, advice);
  const form = h("form", { class: "stack", onsubmit: submit }, inputs, more, actions);
  const kind = (version.text || version.picture) && choice("Kind of input", Object.keys(kinds), showKind);
  return card("Send a request", kind, h("div", { class: "stack" }, form, answer, curl));
}

function checked(parameters) {
  try {
    JSON.parse(parameters || "{}");
  } catch {
    throw new Error("The parameters must be a JSON object.");
  }
  return parameters;
}

function download(json) {
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  h("a", { href, download: SAVED_AS }).click();
  URL.revokeObjectURL(href);
}

/** Integers that a double cannot hold become BigInts. */
function parseExactly(text) {
  const exactly = (_, value, { source } = {}) => (/^-?\d{16,}$/.test(source) ? BigInt(source) : value);
  try {
    return JSON.parse(text, /[[,]-?\d{16}/.test(text) ? exactly : undefined);
  } catch {
    return { error: text.slice(0, 1000) };
  }
}

function replyView(reply, text, ms, ports) {
  const { outputs, error } = parseExactly(text);
  const status = h("span", { class: `pill ${reply.ok ? "good" : "bad"}` }, `${reply.status} ${reply.statusText}`);
  const labelsOf = ({ name }) => ports.find((port) => port.name === name)?.labels ?? [];
  return [
    h("div", { class: "inline" }, status, muted(`${duration(ms)} there and back`)),
    outputs?.map((output) => outputView(output, labelsOf(output))) ?? h("p", { class: "notice bad" }, error),
  ];
}

function outputView({ name, datatype, shape, data = [] }, labels) {
  const shown = data.slice(0, MOST_VALUES_SHOWN).map((value) => (datatype === "BYTES" ? JSON.stringify(value) : value));
  const width = shape.length > 1 && shape.at(-1) <= 16 ? shape.at(-1) : Infinity;
  const text = shown.map((value, at) => (!at ? "" : at % width ? ", " : "\n") + value).join("");
  const rest = data.length > shown.length ? ` … and ${data.length - shown.length} more` : "";
  const isRow = data.length > 1 && data.every(Number.isFinite);
  const addsUp = () => shape.at(-1) === data.length && data.every((p) => p >= 0) && Math.abs(sum(data) - 1) < 1e-3;
  const isScores = isRow && (labels.length === data.length || (datatype.includes("F") && addsUp()));
  const title = h("div", {}, h("code", {}, name), " ", muted(`${datatype} ${shapeText(shape)}`));
  const values = h("pre", { tabindex: 0 }, data.length ? text + rest : "empty");
  const all = h("details", {}, h("summary", {}, "Values"), values);
  return h("div", { class: "output" }, title, isScores ? [bestClasses(data, labels), all] : values);
}

function bestClasses(scores, labels) {
  const ranked = scores.map((score, at) => ({ score, label: labels[at] || `class ${at}` }));
  ranked.sort((a, b) => b.score - a.score);
  const lowest = Math.min(0, ranked.at(-1).score);
  const row = ({ score, label }) => {
    const width = `${(100 * (score - lowest)) / (ranked[0].score - lowest || 1)}%`;
    const bar = h("span", { class: "shares" }, h("i", { class: "indigo", style: { width } }));
    return h("li", {}, h("span", {}, label), bar, muted(score.toFixed(Number.isInteger(score) ? 0 : 4)));
  };
  return h("ol", { class: "classes" }, ranked.slice(0, BEST_CLASSES).map(row));
}
