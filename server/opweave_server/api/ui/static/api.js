// Calls to the server, with this tab's key.

const STORED = "opweave-key";

export const key = {
  get: () => sessionStorage.getItem(STORED),
  set: (value) => sessionStorage.setItem(STORED, value),
  forget: () => sessionStorage.removeItem(STORED),
};

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const modelPath = (name) => `v2/models/${encodeURIComponent(name)}`;

export function call(path, options = {}) {
  // A header is bytes, which fetch takes as characters.
  const bytes = key.get() && String.fromCharCode(...new TextEncoder().encode(key.get()));
  const headers = { ...options.headers, ...(bytes && { Authorization: `Bearer ${bytes}` }) };
  return fetch(path, { ...options, headers });
}

/** Like `call`, but a refusal is thrown. */
export async function demand(path, options) {
  const reply = await call(path, options);
  if (reply.ok) return reply;
  // A proxy's refusal is not JSON.
  const { error } = await reply.json().catch(() => ({}));
  throw new Refused(reply.status, error ?? reply.statusText);
}

/** One of the page's own routes. */
export const askPage = (route, query, options) =>
  demand(`ui/api/${route}?${new URLSearchParams(query)}`, { method: "POST", ...options });
