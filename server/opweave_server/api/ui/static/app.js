// Polls the server, and shows the model that the address names.

import { get, key, modelPath } from "./api.js";
import { modelDetails } from "./details.js";
import { byId, card, duration, fill, h, modelLink, muted, number, setText, table } from "./dom.js";
import { digest, pointsOf, showLive } from "./live.js";

const POINTS_KEPT = 300;
const TONES = { ready: "good", loading: "busy", unloading: "busy", failed: "bad" };

let [models, history, cursor, timer, polling] = [[], [], "", 0, false];
/** The cells that change every second, by model. */
let cells = new Map();
/** What was drawn last. Drawing it again would take away the focus, a selection, or what was typed. */
const drawn = {};

function changed(part, ...facts) {
  const before = drawn[part];
  drawn[part] = JSON.stringify(facts);
  return before !== drawn[part];
}

const chosen = () => new URLSearchParams(location.hash.slice(1)).get("model");
const statePill = (state) => h("span", { class: `pill ${TONES[state] ?? ""}` }, state);

function showStatus(text, tone) {
  setText(byId("status"), text);
  byId("status").className = `pill ${tone}`;
}

async function poll() {
  if (polling) return;
  polling = true;
  clearTimeout(timer);
  const live = await get(`ui/api/live?cursor=${cursor}`, { signal: AbortSignal.timeout(10_000) }).catch((e) => e);
  polling = false;
  if (live.status === 401) return askForKey();
  // The server goes on making points for a hidden tab that asks now and then.
  timer = setTimeout(poll, document.hidden ? 30_000 : 1000);
  byId("app").classList.toggle("stale", live instanceof Error);
  if (live instanceof Error) return showStatus("unreachable", "bad");
  const points = live.points.map((point) => ({ ...point, models: new Map(point.models) }));
  history = [...(live.continues ? history : []), ...points].slice(-POINTS_KEPT);
  ({ models, cursor } = live);
  showStatus(...(live.ready ? ["ready", "good"] : ["not ready", "busy"]));
  setText(byId("release"), live.release);
  showPage(true);
  draw();
}

function showPage(allowed) {
  byId("login").hidden = allowed;
  byId("app").hidden = !allowed;
  byId("forget").hidden = !(allowed && key.get());
}

function askForKey() {
  byId("refused").hidden = !key.get();
  key.forget();
  showStatus("locked", "");
  showPage(false);
  byId("key").focus();
}

function draw() {
  const name = chosen();
  const model = models.find((each) => each.name === name);
  const filter = byId("filter").value.toLowerCase();
  if (changed("lists", models, name, filter)) {
    drawLists(models.filter((each) => each.name.toLowerCase().includes(filter)), name);
  }
  if (changed("heading", name, model, name === null && models.map((each) => each.state))) drawHeading(name, model);
  if (changed("details", name, model?.revision)) drawDetails(model);
  byId("live").hidden = name !== null && !model?.versions.length;
  showLive(pointsOf(history, name));
  for (const [each, { rate, columns }] of cells) {
    const now = digest(pointsOf(history.slice(-60), each));
    setText(rate, now.rate ? `${number(now.rate)}/s` : "");
    const texts = [number(now.rate), duration(now.quantiles[0]), duration(now.quantiles[2]), number(now.failures)];
    columns.forEach((cell, at) => setText(cell, texts[at]));
  }
}

function drawLists(listed, current) {
  const fresh = () => ({ rate: muted(), columns: Array.from({ length: 4 }, () => h("td")) });
  cells = new Map([null, ...listed.map((model) => model.name)].map((name) => [name, fresh()]));
  const link = ({ name, state }) =>
    h(
      "a",
      { href: name === null ? "#" : modelLink(name), "aria-current": name === current && "page", title: state },
      state && h("i", { class: `dot ${TONES[state] ?? ""}` }),
      h("span", { class: "name" }, name ?? "All models"),
      cells.get(name).rate,
    );
  const hadFocus = byId("models").contains(document.activeElement);
  fill(byId("models"), [{ name: null }, ...listed].map(link));
  const currentLink = byId("models").querySelector("[aria-current]");
  if (hadFocus) currentLink?.focus();
  if (changed("current", current)) currentLink?.scrollIntoView({ block: "nearest", inline: "center" });
  byId("filter").hidden = models.length < 10 && !byId("filter").value;

  const row = ({ name, state, failure }) => {
    const named = [h("a", { href: modelLink(name) }, name), h("small", { class: "red" }, failure)];
    return h("tr", {}, h("td", {}, named), h("td", {}, statePill(state)), cells.get(name).columns);
  };
  const headings = ["Model", "State", "Requests/s", "Median", "p99", "Failed"];
  fill(byId("overview"), current === null && card("Models", null, table(headings, listed.map(row))));
}

function drawHeading(name, model) {
  document.title = name === null ? "opweave" : `${name} · opweave`;
  const title = (...children) => h("div", { class: "title" }, h("h1", {}, name ?? "All models"), children);
  const notice = (tone, ...children) => h("p", { class: `notice ${tone}` }, children);
  if (name === null) {
    const ready = models.filter((each) => each.state === "ready").length;
    return fill(byId("heading"), title(muted(`${ready} of ${models.length} ready`)));
  }
  if (!model) return fill(byId("heading"), title(), notice("", "This server has no such model."));
  // Asking for its metadata loads it. A failure shows in the next poll.
  const load = () => get(modelPath(name)).then(poll, poll);
  const { state, failure, versions } = model;
  return fill(
    byId("heading"),
    title(statePill(state), versions.length > 0 && muted(`version ${versions.join(", ")}`)),
    failure && notice("bad", versions.length > 0 && "It goes on serving, but the last load failed: ", failure),
    state === "on demand" && notice("", "Its next request loads it. ", h("button", { onclick: load }, "Load now")),
    state === "not loaded" && notice("", "It is in the repository, and has not been asked to load."),
  );
}

async function drawDetails(model) {
  const asked = drawn.details;
  fill(byId("details"));
  if (!model?.versions.length) return;
  const details = await get(`ui/api/model?${new URLSearchParams({ name: model.name })}`).catch(() => null);
  if (drawn.details !== asked) return;
  if (details?.versions.length) fill(byId("details"), modelDetails(model.name, details));
  else drawn.details = "the next poll asks again";
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  byId("key").value = "";
  poll();
};
byId("forget").onclick = () => {
  key.forget();
  location.reload();
};
byId("filter").oninput = window.onhashchange = draw;
document.onvisibilitychange = () => !document.hidden && byId("login").hidden && poll();
poll();
