// The name and state of what is shown, and the buttons that load and unload a model.

import { demand, modelPath } from "./api.js";
import { breakable, byId, h, muted, notice, redraw } from "./dom.js";

export const TONES = { ready: "good", loading: "busy", waiting: "busy", unloading: "busy", failed: "bad", down: "bad" };
const MEANINGS = {
  waiting: "It waits for its turn to load.",
  "on demand": "Its next request loads it.",
  "not loaded": "It is in the repository, and has not been asked to load.",
  unloading: "It finishes the requests that it has, and takes no more.",
  unloaded: "It was unloaded.",
  down: "Its process has died, and the last attempt to start it again has failed.",
};

/** The latest press of a button: its model, whether it is still under way, and why it failed. */
let attempt = {};

export const statePill = (state) => h("span", { class: `pill ${TONES[state] ?? ""}` }, state);

export function showHeading(live, name, refresh) {
  const { state, failure, versions = [], restarts } = live.model ?? {};
  if (attempt.name !== name) attempt = { name };
  document.title = name === null ? "opweave" : `${name} · opweave`;
  redraw(byId("name"), name, () => breakable(name ?? "All models"));

  const summary = name === null ? `${live.counts.ready} of ${live.counts.all} ready` : "";
  redraw(byId("state"), [state, versions, restarts, summary], () => [
    state && statePill(state),
    summary && muted(summary),
    versions.length > 0 && muted(`version ${versions.join(", ")}`),
    restarts > 0 && h("span", { class: "amber" }, `${restarts} worker restart${restarts > 1 ? "s" : ""}`),
  ]);

  const actions = live.model ? actionsFor(live) : {};
  const button = ([label, act]) =>
    h("button", { "aria-disabled": attempt.isBusy && "true", onclick: () => press(act, refresh) }, label);
  redraw(byId("actions"), [name, Object.keys(actions), attempt.isBusy], () => Object.entries(actions).map(button));

  const needsAdmin = live.mode === "explicit" && !live.is_admin && ["not loaded", "unloaded", "failed"].includes(state);
  // A failed load is the model's own failure too, and is told once.
  const refusal = !(failure && attempt.error?.includes(failure)) && attempt.error;
  redraw(byId("notices"), [name, state, failure, needsAdmin, refusal], () => [
    name !== null && !state && notice("", "This server has no such model."),
    failure && notice("bad", versions.length > 0 && "It goes on serving, but the last load failed: ", failure),
    MEANINGS[state] && notice(TONES[state] ?? "", MEANINGS[state]),
    needsAdmin && notice("", "Only an admin can load it."),
    refusal && notice("bad", refusal),
  ]);
}

function actionsFor({ mode, is_admin, model: { name, state } }) {
  const order = (verb) => () => demand(`v2/repository/models/${encodeURIComponent(name)}/${verb}`, { method: "POST" });
  const mayOrder = is_admin && ["explicit", "lazy"].includes(mode);
  // Any key may ask for a model's metadata, which loads a model that is on demand.
  const load = mayOrder ? order("load") : (mode === "lazy" || state === "on demand") && (() => demand(modelPath(name)));
  if (["ready", "down"].includes(state)) return mayOrder ? { Reload: load, Unload: order("unload") } : {};
  if (!load || TONES[state] === "busy") return {};
  return state === "failed" ? { "Try again": load } : { Load: load };
}

async function press(act, refresh) {
  if (attempt.isBusy) return;
  const own = (attempt = { name: attempt.name, isBusy: true });
  refresh();
  own.error = await act().then(() => null, (error) => error.message);
  own.isBusy = false;
  refresh();
}
