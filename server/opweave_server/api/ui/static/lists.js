// The list of models at the side, and the table of them all.

import { breakable, byId, card, duration, h, modelLink, muted, number, redraw, setText, table } from "./dom.js";
import { TONES, statePill } from "./heading.js";

const FIGURES = {
  "Requests/s": ({ rate }) => number(rate),
  Median: ({ quantiles }) => duration(quantiles?.[0]),
  p99: ({ quantiles }) => duration(quantiles?.[2]),
  Failed: ({ failures }) => number(failures),
};

export function showLists({ models, minute, counts }, current) {
  const listed = models.map(({ name, state, failure }) => ({ name, state, failure }));
  const left = counts.matching - models.length;
  const more = () => left > 0 && h("p", { class: "muted more" }, `${left} more. Use the filter to find one.`);
  byId("filter").hidden = counts.all < 10 && !byId("filter").value;

  const links = () => [[{ name: null }, ...listed].map((model) => link(model, current)), more()];
  if (redraw(byId("models"), [listed, left, current], links)) centreCurrentLink();
  byId("models").querySelectorAll("a .muted").forEach((cell, at) => {
    const { rate } = at ? models[at - 1].minute : minute;
    setText(cell, rate ? `${number(rate)}/s` : "");
  });

  const headings = ["Model", "State", ...Object.keys(FIGURES)];
  const overview = () => card("Models", muted("last minute"), table(headings, listed.map(row)), more());
  redraw(byId("overview"), [listed, left, current], () => current === null && overview());
  byId("overview").querySelectorAll("tbody tr").forEach((line, at) => {
    Object.values(FIGURES).forEach((text, column) => setText(line.cells[column + 2], text(models[at].minute)));
    line.lastChild.classList.toggle("red", models[at].minute.failures > 0);
  });
}

const link = ({ name, state }, current) =>
  h(
    "a",
    { href: name === null ? "#" : modelLink(name), "aria-current": name === current && "page", title: state },
    state && h("i", { class: `dot ${TONES[state] ?? ""}` }),
    h("span", { class: "name" }, name ?? "All models"),
    muted(),
  );

function row({ name, state, failure }) {
  const reason = h("small", { class: "red" }, breakable(failure));
  const named = [h("a", { href: modelLink(name) }, breakable(name)), reason];
  const figures = Object.keys(FIGURES).map((label) => h("td", { "data-label": label }));
  return h("tr", {}, h("td", {}, named), h("td", {}, statePill(state)), figures);
}

/** On a phone the list scrolls sideways. `scrollIntoView` would move the whole page too. */
function centreCurrentLink() {
  const [list, current] = [byId("models"), byId("models").querySelector("[aria-current]")];
  if (current) list.scrollLeft = current.offsetLeft - (list.clientWidth - current.clientWidth) / 2;
}
