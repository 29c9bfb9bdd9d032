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

export async function get(path, options) {
  const reply = await call(path, options);
  if (reply.ok) return reply.json();
  // A proxy's refusal is not JSON.
  const { error } = await reply.json().catch(() => ({}));
  throw new Refused(reply.status, error ?? reply.statusText);
}
