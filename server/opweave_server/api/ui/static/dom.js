// Elements and numbers. Strings only ever become text nodes, so no name can become markup.

function build(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    // The page's policy forbids the attribute, and allows the object.
    else if (key === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

export const h = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Leaves equal text alone, so that a selection in it survives. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const drawnFrom = new WeakMap();

/** Fills an element only if its facts have changed, and then keeps the keyboard's place. Says whether it did. */
export function redraw(element, facts, children) {
  const text = JSON.stringify(facts);
  if (drawnFrom.get(element) === text) return false;
  drawnFrom.set(element, text);
  const focused = document.activeElement;
  const hadFocus = focused !== element && element.contains(focused);
  fill(element, children());
  const identity = (control) => control.getAttribute("href") ?? control.textContent;
  const isSame = (control) => identity(control) === identity(focused);
  const heir = hadFocus && ([...element.querySelectorAll("a, button")].find(isSame) ?? byId("name"));
  if (heir) heir.focus({ preventScroll: true });
  return true;
}

/** A name that a narrow screen breaks between its words. */
export const breakable = (name) => name.split(/(?<=[_./:])/).map((word, at) => [at > 0 && h("wbr"), word]);

export const notice = (tone, ...children) => h("p", { class: `notice ${tone}` }, children);

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export const card = (title, aside, ...children) =>
  h("section", { class: "card" }, h("div", { class: "title" }, h("h2", {}, title), aside), children);

export const muted = (...children) => h("span", { class: "muted" }, children);

export const swatch = (colour) => h("i", { class: `swatch ${colour}` });

export const table = (headings, rows) =>
  h(
    "table",
    {},
    h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows),
  );

/** Shares of a whole, side by side. Each part has a name, a colour, a value and that value's text. */
export function shares(parts) {
  const pieces = parts.filter((part) => part.value);
  const total = sum(pieces.map((part) => part.value));
  const piece = ({ colour, value }) => h("i", { class: colour, style: { flexGrow: (100 * value) / total } });
  const entry = ({ name, colour, text }) => h("span", {}, swatch(colour), `${name} `, h("b", {}, text));
  return [h("div", { class: "shares" }, pieces.map(piece)), h("div", { class: "legend" }, parts.map(entry))];
}

/** Buttons of which one is pressed. */
export function choice(label, names, first, onChoose) {
  const buttons = names.map((name) => h("button", { type: "button", "aria-pressed": `${name === first}` }, name));
  for (const button of buttons) {
    button.onclick = () => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
      onChoose(button.textContent);
    };
  }
  return h("div", { class: "choice", role: "group", "aria-label": label }, buttons);
}

export const sum = (values) => values.reduce((a, b) => a + b, 0);

export const product = (values) => values.reduce((a, b) => a * b, 1);

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

export const number = (value) => (value == null ? "–" : threeDigits.format(value));

export function duration(ms) {
  if (ms == null) return "–";
  if (ms === 0) return "0";
  return ms < 0.9995 ? `${number(ms * 1000)} µs` : ms < 999.5 ? `${number(ms)} ms` : `${number(ms / 1000)} s`;
}

export const shapeText = (shape) => `[${shape.map((size) => (size < 0 ? "?" : size)).join(", ")}]`;

export const modelLink = (name) => `#${new URLSearchParams({ model: name })}`;
