// A request, both for fetch and as the shell command that sends the same bytes.

import { key } from "./api.js";

const MOST_CHARACTERS_INLINE = 4000;
export const SAVED_AS = "request.json";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** `data` is curl's option for the body, and `toSave` is JSON that the command reads from SAVED_AS. */
function request(path, headers, body, data, toSave = false) {
  const curl = [
    `curl ${quoted(new URL(path, location.href).href)}`,
    ...Object.entries(headers).map(([name, value]) => `-H '${name}: ${value}'`),
    ...(key.get() ? ['-H "Authorization: Bearer $OPWEAVE_KEY"'] : []),
    data,
  ].join(" \\\n  ");
  return { path, options: { method: "POST", headers, body }, curl, toSave };
}

export function jsonRequest(path, json) {
  const toSave = json.length > MOST_CHARACTERS_INLINE && json;
  const data = `-d ${toSave ? `@${SAVED_AS}` : quoted(json)}`;
  return request(path, { "Content-Type": "application/json" }, json, data, toSave);
}

export const fileRequest = (path, file) =>
  request(path, { "Content-Type": "application/octet-stream" }, file, `--data-binary ${quoted(`@./${file.name}`)}`);

/** A v2 request. Each tensor has a port, a shape, and either its values as JSON texts or a file. */
export function tensorRequest(path, tensors, parameters) {
  const inputs = tensors.map(({ port: { name, datatype }, shape, values, file }) => {
    const rest = file ? `"parameters": {"binary_data_size": ${file.size + 4}}` : `"data": [${values.join(",")}]`;
    return `{"name": ${JSON.stringify(name)}, "datatype": "${datatype}", "shape": [${shape.join(", ")}], ${rest}}`;
  });
  const json = `{"inputs": [${inputs.join(", ")}]${parameters && `, "parameters": ${parameters}`}}`;
  const files = tensors.map((tensor) => tensor.file).filter(Boolean);
  if (!files.length) return jsonRequest(path, json);

  const toSave = json.length > MOST_CHARACTERS_INLINE && json;
  const length = new Blob([json]).size;
  const headers = { "Content-Type": "application/octet-stream", "Inference-Header-Content-Length": length };
  const body = new Blob([json, ...files.flatMap((file) => [lengthOf(file), file])]);
  const octal = (bytes) => Array.from(bytes, (byte) => `\\${byte.toString(8).padStart(3, "0")}`).join("");
  const parts = [
    toSave ? `cat ${SAVED_AS}` : `printf %s ${quoted(json)}`,
    ...files.map((file) => `printf '${octal(lengthOf(file))}'; cat ${quoted(`./${file.name}`)}`),
  ];
  const piped = request(path, headers, body, "--data-binary @-", toSave);
  return { ...piped, curl: `{ ${parts.join("\n  ")}\n} | ${piped.curl}` };
}

/** An element of a BYTES tensor begins with its length. */
function lengthOf(file) {
  const bytes = new Uint8Array(4);
  new DataView(bytes.buffer).setUint32(0, file.size, true);
  return bytes;
}
