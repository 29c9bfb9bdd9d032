// Polls the server, and shows the model that the address names.

import { Refused, askPage, demand, key } from "./api.js";
import { showModel } from "./details.js";
import { byId, setText } from "./dom.js";
import { showFailures } from "./failures.js";
import { showHeading } from "./heading.js";
import { showLists } from "./lists.js";
import { showLive } from "./live.js";

let [timer, polling, isAdmitted, movesFocus] = [0, new AbortController(), false, false];

const chosen = () => new URLSearchParams(location.hash.slice(1)).get("model");

function showStatus(text, tone) {
  setText(byId("status"), text);
  byId("status").className = `pill ${tone}`;
}

async function fetchLive(name, signal) {
  if (!isAdmitted && !key.get()) {
    const access = await (await demand("ui/access", { signal })).json();
    if (access.needs_key) throw new Refused(401);
  }
  const query = { filter: byId("filter").value, ...(name !== null && { name }) };
  return (await askPage("live", query, { signal })).json();
}

/** Replaces any poll that is under way, since that one may be about another model. */
async function poll() {
  clearTimeout(timer);
  polling.abort();
  polling = new AbortController();
  const [name, { signal }] = [chosen(), polling];
  const live = await fetchLive(name, AbortSignal.any([signal, AbortSignal.timeout(10_000)])).catch((error) => error);
  if (signal.aborted) return;
  if (live.status === 401) return askForKey();
  if (!document.hidden) timer = setTimeout(poll, 1000);
  byId("app").classList.toggle("stale", live instanceof Error);
  if (live instanceof Error) return showStatus("unreachable", "bad");
  showStatus(...(live.ready ? ["ready", "good"] : ["not ready", "busy"]));
  setText(byId("release"), live.release);
  admit(true);
  showLists(live, name);
  showHeading(live, name, poll);
  showLive(live, name);
  showFailures(live, name);
  showModel(live.model);
  if (movesFocus) byId("name").focus();
  movesFocus = false;
}

function admit(allowed) {
  isAdmitted = byId("login").hidden = allowed;
  byId("app").hidden = !allowed;
  byId("forget").hidden = !(allowed && key.get());
}

function askForKey() {
  byId("refused").hidden = !key.get();
  key.forget();
  showStatus("locked", "");
  admit(false);
  byId("key").focus();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  byId("key").value = "";
  movesFocus = true;
  poll();
};
byId("forget").onclick = () => {
  key.forget();
  location.reload();
};
window.onhashchange = () => {
  // The link that was followed is about to go, unless it is in the list of models.
  movesFocus = !byId("models").contains(document.activeElement);
  showModel(null);
  poll();
};
byId("filter").oninput = poll;
document.onvisibilitychange = () => !document.hidden && byId("login").hidden && poll();
poll();
