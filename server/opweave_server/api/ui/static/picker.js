// A place to choose or drop a file, with a preview of what the model gets from it.

import { askPage } from "./api.js";
import { download, fill, h, muted } from "./dom.js";

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

/** A preview from the server, which does the resizing for a model that takes files. */
export const serverPreview = (name, version, input) => async (body) => {
  const reply = await askPage("preview", { name, version, input }, { body });
  const picture = await createImageBitmap(await reply.blob());
  const canvas = h("canvas", { width: picture.width, height: picture.height });
  canvas.getContext("2d").drawImage(picture, 0, 0);
  return canvas;
};

/**
 * `state` keeps the file. `sample` is the base64 of a PNG to start with, and `preview` makes a canvas from a file.
 * The result's `read` gives the file, its canvas once that is ready, or why there is none.
 */
export function filePicker(label, state, { sample, preview, onChange }) {
  const input = h("input", { type: "file", accept: preview && "image/*", "aria-label": label });
  const shown = h("span", { class: "preview" }, muted("Choose a file, or drop one here"));
  const drop = h("label", { class: "drop", ondragover: (event) => event.preventDefault() }, input, shown);
  const sampleFile = sample && new File([bytesOf(sample)], "sample.png", { type: "image/png" });
  const onclick = () => download(sampleFile, sampleFile.name);
  const save = h("button", { type: "button", class: "link", hidden: true, onclick }, "Save sample.png for curl");
  let current = {};

  async function take(file) {
    const own = (current = { file });
    save.hidden = file !== sampleFile;
    fill(shown, file.name);
    if (!preview) return;
    await preview(file).then((canvas) => (own.canvas = canvas), (problem) => (own.problem = problem));
    if (own !== current) return;
    const { canvas, problem } = own;
    canvas?.classList.toggle("coarse", canvas.height < 96);
    const note = canvas ? `The model gets this, at ${canvas.width}×${canvas.height}.` : problem.message;
    const small = (text) => h("small", { class: "muted" }, text);
    fill(shown, canvas, h("span", {}, file.name, small(note), small("Choose or drop another.")));
    onChange({ isSameInput: true });
  }

  function choose(file) {
    if (!file) return;
    take((state.file = file));
    onChange();
  }

  input.onchange = () => choose(input.files[0]);
  drop.ondrop = (event) => {
    event.preventDefault();
    choose(event.dataTransfer.files[0]);
  };
  if (state.file ?? sampleFile) take(state.file ?? sampleFile);
  return { element: h("div", { class: "stack tight" }, drop, save), read: () => current };
}
