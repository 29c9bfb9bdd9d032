// The part of the form for one input tensor. It gives a shape, and either values as JSON texts or a file.

import { breakable, choice, h, muted, product, shapeText } from "./dom.js";
import { bind, draft } from "./drafts.js";
import { filePicker, serverPreview } from "./picker.js";
import { drawPicture, pictureLayout, pictureTensor, scalesFor } from "./pictures.js";
import { shapeFor, sizesOf, valuesOf } from "./values.js";

const MOST_VALUES = 1 << 22;

export function inputField(model, version, port, onChange) {
  const { name, datatype } = port;
  const [isText, isFloat] = [datatype === "BYTES", datatype.includes("F")];
  const takesFiles = version.file_inputs.includes(name) || (port === version.shortcut && version.picture !== null);
  const layout = pictureLayout(port, version);
  const state = draft(model, "input", name, isText);
  const fallback = { shape: port.shape.map(Math.abs), data: port.optional ? [] : ["A cat sleeps on the sofa."] };
  const example = version.example.find((each) => each.name === name) ?? fallback;
  const modes = isText ? ["Text", "File"] : ["Values", "Random", ...(layout ? ["Picture"] : [])];
  let mode = modes.includes(state.mode) ? state.mode : takesFiles ? "File" : modes[example.data || isText ? 0 : 1];
  let random = [];

  const shape = h("input", { "aria-label": `Shape of ${name}` });
  const values = h("textarea", { rows: 3, spellcheck: "false", "aria-label": `Values of ${name}` });
  values.placeholder = port.optional ? "Left out while this is empty" : "";
  const scale = h("select", {}, scalesFor(datatype).map((each) => h("option", {}, each)));
  bind(shape, state, "shape", example.shape.join(", "), onChange);
  bind(scale, state, `scale of ${datatype}`, scale.value, onChange);
  bind(values, state, "text", takesFiles ? "" : (example.data ?? [1]).join(isText ? "\n" : " "), () => {
    state.shape = shape.value = shapeFor(values.value, port, sizesOf(shape.value)).join(", ");
    onChange();
  });
  const inBrowser = layout && ((file) => drawPicture(file, layout, port.shape));
  const preview = takesFiles ? serverPreview(model, version.version, name) : inBrowser;
  const picker = filePicker(`File for ${name}`, state, { sample: takesFiles && version.picture, preview, onChange });

  const hint = isText ? "One element on each line." : "Numbers, or nested lists. A single value fills the tensor.";
  const panels = [
    [["Values", "Text"], h("div", {}, values, h("small", { class: "muted" }, hint))],
    [["Values", "Text", "Random"], h("label", { class: "inline" }, "Shape", shape)],
    [["File", "Picture"], picker.element],
    [scale.length > 1 ? ["Picture"] : [], h("label", { class: "inline" }, "Pixels", scale)],
  ];
  const showMode = () => panels.forEach(([shownIn, panel]) => (panel.hidden = !shownIn.includes(mode)));

  function readFile() {
    const { file, canvas, problem } = picker.read();
    if (!file && port.optional) return null;
    if (!file) throw new Error(`Choose a file for ${name}.`);
    if (!layout) return { shape: port.shape.map(Math.abs), file };
    if (!canvas) throw problem ?? new Error(`Reading ${file.name}…`);
    return pictureTensor(canvas, layout, port.shape, scale.value);
  }

  function read() {
    if (mode === "File" || mode === "Picture") return readFile();
    if (mode !== "Random" && port.optional && !values.value.trim()) return null;
    const sizes = sizesOf(shape.value);
    if (!sizes.every((size) => Number.isInteger(size) && size >= 0)) {
      throw new Error(`The shape of ${name} must be sizes, such as 1, 3.`);
    }
    const count = product(sizes);
    if (count > MOST_VALUES) throw new Error(`${name} has more than the ${MOST_VALUES} values that this form sends.`);
    if (mode === "Random") {
      const highest = layout ? { UINT8: 255, INT8: 127 }[datatype] : 1;
      const draw = () => (isFloat ? +Math.random().toFixed(3) : Math.round(Math.random() * highest));
      if (random.length !== count) random = Array.from({ length: count }, draw);
      return { shape: sizes, values: datatype === "BOOL" ? random.map(Boolean) : random };
    }
    const given = valuesOf(values.value, isText);
    if (given.length !== 1 && given.length !== count) {
      throw new Error(`${name} has ${given.length} values, and its shape ${shapeText(sizes)} needs ${count}.`);
    }
    return { shape: sizes, values: given.length === 1 ? Array(count).fill(given[0]) : given };
  }

  showMode();
  const chooser = choice(`Source of ${name}`, modes, mode, (chosen) => {
    [state.mode, mode, random] = [chosen, chosen, []];
    showMode();
    onChange();
  });
  const named = h("span", {}, h("code", {}, breakable(name)), " ", muted(datatype));
  const title = h("div", { class: "title" }, named, chooser);
  return { element: h("div", { class: "input" }, title, panels.map(([, panel]) => panel)), port, read };
}
