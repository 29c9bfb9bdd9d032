// The latest requests that failed, and why.

import { breakable, byId, card, h, modelLink, muted, redraw } from "./dom.js";

export function showFailures({ failures, is_admin, model }, name) {
  const item = ({ time, status, outcome, message, count, model }) => {
    const date = new Date(time * 1000);
    const isToday = date.toDateString() === new Date().toDateString();
    const facts = [
      h("span", { class: "pill bad" }, `${status} ${outcome}`),
      name === null && model !== null && h("a", { href: modelLink(model) }, breakable(model)),
      count > 1 && muted(`${count} times`),
      h("time", { class: "muted" }, isToday ? date.toLocaleTimeString() : date.toLocaleString()),
    ];
    return h("li", {}, h("div", { class: "facts" }, facts), message !== null && h("p", {}, message));
  };
  const hint = !is_admin && muted("Only an admin sees the messages, since they may quote a request.");
  const isShown = failures.length > 0 && (name === null || model !== null);
  const list = () => card("Latest errors", hint, h("ul", { class: "failures" }, failures.map(item)));
  redraw(byId("failures"), [failures, name, isShown], () => isShown && list());
}
