// What was typed and chosen. It outlives the form, which goes with each change of model, version or load.

const drafts = new Map();

/** The object in which one part of a model's form keeps its state. It is empty at first. */
export function draft(...names) {
  const id = JSON.stringify(names);
  if (!drafts.has(id)) drafts.set(id, {});
  return drafts.get(id);
}

/** Makes a text field or a menu show and keep `state[name]`, which is `start` until somebody changes it. */
export function bind(field, state, name, start, onChange) {
  field.value = state[name] ?? start;
  field.addEventListener("input", () => {
    state[name] = field.value;
    onChange();
  });
  return field;
}
