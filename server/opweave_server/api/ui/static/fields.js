// The part of the form for one input. It gives a shape, and either values as JSON texts or a file.

import { choice, fill, h, muted, product, shapeText } from "./dom.js";
import { drawPicture, pictureLayout, pictureTensor, scalesFor } from "./pictures.js";

const MOST_VALUES = 1 << 22;
const FREE_SIZE = 8;

/** Numbers stay text, since JavaScript's own would round a large integer. The server names what is no number. */
function asJson(word) {
  if (/^(-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|true|false)$/i.test(word)) return word.toLowerCase();
  return Number.isFinite(Number(word)) ? String(Number(word)) : JSON.stringify(word);
}

export function inputField(port, version, onChange) {
  const { name, datatype } = port;
  const isText = datatype === "BYTES";
  const isFloat = datatype.includes("F");
  const layout = pictureLayout(port, version);
  const modes = isText ? ["Text", "File"] : ["Values", "Random", ...(layout ? ["Picture"] : [])];
  const takesFiles = version.image_format === "picture" || port === version.picture;
  if (isText ? takesFiles : layout && !layout.bare) modes.unshift(modes.pop());
  let [mode, file, canvas, problem, random] = [modes[0], null, null, null, []];

  const freeSize = (axis) => (isText || (axis === 0 && layout?.height !== 0) ? 1 : FREE_SIZE);
  const start = port.shape.map((size, axis) => (size < 0 ? freeSize(axis) : size));
  const shape = h("input", { value: start.join(", "), "aria-label": `Shape of ${name}`, oninput: onChange });
  const values = h("textarea", { rows: 3, spellcheck: "false", "aria-label": `Values of ${name}`, oninput: typed });
  values.value = port.optional ? "" : isText ? "Hello, world" : datatype === "BOOL" ? "true" : isFloat ? "0" : "1";
  values.placeholder = port.optional ? "Left out while this is empty" : "";
  const scale = h("select", { onchange: onChange }, scalesFor(datatype).map((each) => h("option", {}, each)));
  const picker = h("input", { type: "file", accept: layout && "image/*", "aria-label": `File for ${name}` });
  const preview = h("span", { class: "preview" }, muted("Choose a file, or drop one here"));
  const drop = h("label", { class: "drop", ondragover: (event) => event.preventDefault() }, picker, preview);
  picker.onchange = () => take(picker.files[0]);
  drop.ondrop = (event) => {
    event.preventDefault();
    take(event.dataTransfer.files[0]);
  };

  const hint = isText ? "One element on each line." : "With commas or spaces. A single value fills the tensor.";
  const panels = [
    [["Values", "Text"], h("div", {}, values, h("small", { class: "muted" }, hint))],
    [["Values", "Text", "Random"], h("label", { class: "inline" }, "Shape", shape)],
    [["File", "Picture"], drop],
    [scale.length > 1 ? ["Picture"] : [], h("label", { class: "inline" }, "Pixels", scale)],
  ];

  function setMode(chosen) {
    [mode, random] = [chosen, []];
    for (const [shownIn, panel] of panels) panel.hidden = !shownIn.includes(mode);
  }

  function words() {
    if (isText) return values.value.replace(/\n$/, "").split("\n").map((line) => JSON.stringify(line));
    return values.value.split(/[\s,;[\]]+/).filter(Boolean).map(asJson);
  }

  /** Nested lists have a shape of their own. Otherwise the number of values settles one free axis. */
  function typed() {
    const count = words().length;
    const nested = isText ? [] : nestingOf(values.value);
    if (nested.length > 1 && (port.any_rank || nested.length === port.shape.length)) {
      shape.value = nested.join(", ");
      return onChange();
    }
    const free = port.shape.lastIndexOf(-1);
    const sizes = sizesOf(shape.value);
    const size = count / product(sizes.filter((_, axis) => axis !== free));
    const settles = free >= 0 && sizes.length === port.shape.length && Number.isInteger(size) && (isText || count > 1);
    if (settles) shape.value = sizes.with(free, size).join(", ");
    onChange();
  }

  async function take(chosen) {
    if (!chosen) return;
    const outcome = await drawPicture(chosen, layout ?? {}, layout && port.shape).catch((error) => error);
    [file, canvas, problem] = outcome instanceof Error ? [chosen, null, layout && outcome] : [chosen, outcome, null];
    fill(preview, canvas, h("span", {}, file.name));
    onChange();
  }

  function read() {
    if (mode === "File" || mode === "Picture") {
      if (!file && port.optional) return null;
      if (!file || problem) throw problem ?? new Error(`Choose a file for ${name}.`);
      return layout ? pictureTensor(canvas, layout, port.shape, scale.value) : { shape: start, file };
    }
    if (mode !== "Random" && port.optional && !values.value.trim()) return null;
    const sizes = sizesOf(shape.value);
    if (!sizes.every((size) => Number.isInteger(size) && size >= 0)) {
      throw new Error(`The shape of ${name} must be sizes, such as 1, 3.`);
    }
    const count = product(sizes);
    if (count > MOST_VALUES) throw new Error(`${name} has more than the ${MOST_VALUES} values that this form sends.`);
    if (mode === "Random") {
      const draw = () => (isFloat ? +Math.random().toFixed(3) : Math.round(Math.random()));
      if (random.length !== count) random = Array.from({ length: count }, draw);
      return { shape: sizes, values: datatype === "BOOL" ? random.map(Boolean) : random };
    }
    const given = words();
    if (given.length !== 1 && given.length !== count) {
      throw new Error(`${name} has ${given.length} values, and its shape ${shapeText(sizes)} needs ${count}.`);
    }
    return { shape: sizes, values: given.length === 1 ? Array(count).fill(given[0]) : given };
  }

  setMode(mode);
  const chooser = choice(`Source of ${name}`, modes, (chosen) => {
    setMode(chosen);
    onChange();
  });
  const title = h("div", { class: "title" }, h("span", {}, h("code", {}, name), " ", muted(datatype)), chooser);
  const element = h("div", { class: "input" }, title, panels.map(([, panel]) => panel));
  return { element, port, read };
}

function nestingOf(text) {
  const sizes = [];
  try {
    for (let list = JSON.parse(text); Array.isArray(list); list = list[0]) sizes.push(list.length);
  } catch {
    // Then it is just values.
  }
  return sizes;
}

const sizesOf = (text) => text.split(/[\s,x×[\]]+/).filter(Boolean).map(Number);
