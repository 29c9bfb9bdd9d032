// An inference request, both for fetch and as the shell command that sends the same bytes.

import { key } from "./api.js";

const MOST_CHARACTERS_INLINE = 4000;
export const SAVED_AS = "request.json";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** Each tensor has a port, a shape, and either its values as JSON texts or a file. */
export function buildRequest(path, tensors, parameters) {
  const inputs = tensors.map(({ port: { name, datatype }, shape, values, file }) => {
    const rest = file ? `"parameters": {"binary_data_size": ${file.size + 4}}` : `"data": [${values.join(",")}]`;
    return `{"name": ${JSON.stringify(name)}, "datatype": "${datatype}", "shape": [${shape.join(", ")}], ${rest}}`;
  });
  const json = `{"inputs": [${inputs.join(", ")}]${parameters && `, "parameters": ${parameters}`}}`;
  const files = tensors.map((tensor) => tensor.file).filter(Boolean);
  const headers = files.length
    ? { "Content-Type": "application/octet-stream", "Inference-Header-Content-Length": new Blob([json]).size }
    : { "Content-Type": "application/json" };
  const body = new Blob([json, ...files.flatMap((file) => [lengthOf(file), file])]);
  const isSaved = json.length > MOST_CHARACTERS_INLINE;

  const command = [
    `curl ${quoted(new URL(path, location.href).href)}`,
    ...Object.entries(headers).map(([name, value]) => `-H '${name}: ${value}'`),
    ...(key.get() ? ['-H "Authorization: Bearer $OPWEAVE_KEY"'] : []),
    files.length ? "--data-binary @-" : `-d ${isSaved ? `@${SAVED_AS}` : quoted(json)}`,
  ].join(" \\\n  ");
  const octal = (bytes) => Array.from(bytes, (byte) => `\\${byte.toString(8).padStart(3, "0")}`).join("");
  const parts = [
    isSaved ? `cat ${SAVED_AS}` : `printf %s ${quoted(json)}`,
    ...files.map((file) => `printf '${octal(lengthOf(file))}'; cat ${quoted(`./${file.name}`)}`),
  ];
  const curl = files.length ? `{ ${parts.join("\n  ")}\n} | ${command}` : command;
  return { path, options: { method: "POST", headers, body }, curl, toSave: isSaved && json };
}

/** An element of a BYTES tensor begins with its length. */
function lengthOf(file) {
  const bytes = new Uint8Array(4);
  new DataView(bytes.buffer).setUint32(0, file.size, true);
  return bytes;
}
