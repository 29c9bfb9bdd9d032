// The card that sends a request and shows its answer. Any change to the input takes the answer away.

import { call, modelPath } from "./api.js";
import { card, choice, download, duration, fill, h, muted, notice, setText } from "./dom.js";
import { bind, draft } from "./drafts.js";
import { inputField } from "./fields.js";
import { outputViews } from "./outputs.js";
import { readReply } from "./reply.js";
import { SAVED_AS, tensorRequest } from "./request.js";
import { taskKinds } from "./tasks.js";

// A kind of input is a function from `onChange` to its fields' elements, an example of its parameters, and `build`.
// That takes the parameters as JSON text, and gives a request whose `view` turns the answer into elements.

function tensorKind(name, version, ports, isHighest) {
  const path = `${modelPath(name)}${isHighest ? "" : `/versions/${version.version}`}/infer`;
  return (onChange) => {
    const fields = ports.map((port) => inputField(name, version, port, onChange));
    const build = (parameters) => {
      const tensors = fields.map(({ port, read }) => ({ port, ...read() })).filter((tensor) => tensor.shape);
      const view = ({ outputs }) => outputViews(outputs, version.outputs);
      return { ...tensorRequest(path, tensors, parameters), view };
    };
    return { elements: fields.map((field) => field.element), hint: '{"binary_data_output": true}', build };
  };
}

function kindsOf(name, version, isHighest) {
  // The task routes always reach the highest version.
  const tasks = isHighest ? taskKinds(name, version) : {};
  const shortcut = !Object.keys(tasks).length && version.shortcut;
  return {
    ...tasks,
    ...(shortcut && { [version.picture ? "Picture" : "Text"]: tensorKind(name, version, [shortcut], isHighest) }),
    Tensors: tensorKind(name, version, version.inputs, isHighest),
  };
}

export function requestForm(name, version, isHighest) {
  const [kinds, state] = [kindsOf(name, version, isHighest), draft(name, "form")];
  let [kind, parameters, request, sending] = [null, null, null, new AbortController()];

  const [inputs, more] = [h("div", { class: "stack" }), h("details")];
  const send = h("button", { class: "primary" }, "Send");
  const advice = h("span", { class: "muted advice", role: "status" });
  const answer = h("div", { class: "answer", "aria-live": "polite" });
  const command = h("pre", { class: "curl", tabindex: 0 });
  const saveRequest = () => download(new Blob([request.toSave]), SAVED_AS);
  const save = h("button", { type: "button", onclick: saveRequest }, `Save ${SAVED_AS}`);
  const copy = h("button", { type: "button", onclick: copyCommand }, "Copy");
  const curl = h("details", {}, h("summary", {}, "As curl"), command, h("div", { class: "inline" }, copy, save));

  function clearAnswer(words) {
    sending.abort();
    fill(answer, h("p", { class: "empty" }, words));
  }

  function update({ isSameInput } = {}) {
    if (!isSameInput) clearAnswer("The answer shows here.");
    try {
      request = kind.build(checked(parameters.value.trim()));
      setText(command, request.curl);
      setText(advice, "");
    } catch (error) {
      request = null;
      setText(advice, error.message);
    }
    // A button that is really disabled would lose the focus.
    send.setAttribute("aria-disabled", !request);
    curl.hidden = !request;
    save.hidden = !request?.toSave;
    setText(copy, "Copy");
  }

  function showKind(label) {
    const own = (kind = kinds[label]((change) => kind === own && update(change)));
    const field = h("input", { "aria-label": "Parameters", placeholder: kind.hint });
    const start = version.parameters ? JSON.stringify(version.parameters) : "";
    parameters = bind(field, draft(name, "parameters"), label, start, update);
    more.open = parameters.value !== "";
    fill(more, h("summary", {}, "Parameters"), parameters);
    fill(inputs, kind.elements);
    update();
  }

  function copyCommand() {
    // navigator.clipboard is missing where a page comes from another machine over plain HTTP.
    getSelection().selectAllChildren(command);
    if (document.execCommand("copy")) setText(copy, "Copied");
  }

  async function submit(event) {
    event.preventDefault();
    if (!request) return;
    clearAnswer("Waiting for the answer…");
    sending = new AbortController();
    const { signal } = sending;
    const shown = await answerTo(request, signal).catch((error) => notice("bad", `No answer: ${error.message}`));
    if (signal.aborted) return;
    fill(answer, shown);
    // On a phone the answer is under the form.
    answer.scrollIntoView({ block: "nearest" });
  }

  const labels = Object.keys(kinds);
  const first = labels.includes(state.kind) ? state.kind : labels[0];
  showKind(first);
  const choose = (label) => showKind((state.kind = label));
  const chooser = labels.length > 1 && choice("Kind of input", labels, first, choose);
  const actions = h("div", { class: "inline" }, send, advice);
  const form = h("form", { class: "stack", onsubmit: submit }, inputs, actions, more, curl);
  return card("Send a request", chooser, h("div", { class: "columns exchange" }, form, answer));
}

function checked(parameters) {
  try {
    if (JSON.parse(parameters || "{}").constructor === Object) return parameters;
  } catch {
    // It is not even JSON.
  }
  throw new Error("The parameters must be a JSON object.");
}

async function answerTo({ path, options, view }, signal) {
  const began = performance.now();
  const reply = await call(path, { ...options, signal });
  const bytes = await reply.arrayBuffer();
  const took = muted(`${duration(performance.now() - began)} in all`);
  const { content, isBinary } = readReply(bytes, reply.headers);
  const status = h("span", { class: `pill ${reply.ok ? "good" : "bad"}` }, `${reply.status} ${reply.statusText}`);
  const onclick = () => download(new Blob([bytes]), isBinary ? "answer.bin" : "answer.json");
  const save = reply.ok && h("button", { type: "button", onclick }, "Save answer");
  const body = reply.ok && !content.error ? await view(content) : notice("bad", content.error);
  return [h("div", { class: "facts" }, status, took, save), body];
}
