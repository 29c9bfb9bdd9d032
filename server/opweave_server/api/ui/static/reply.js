// Reads the body of a reply: JSON, and the binary tensors that may follow it.

const ARRAYS = {
  BOOL: Uint8Array, UINT8: Uint8Array, UINT16: Uint16Array, UINT32: Uint32Array, UINT64: BigUint64Array,
  INT8: Int8Array, INT16: Int16Array, INT32: Int32Array, INT64: BigInt64Array,
  FP16: Uint16Array, BF16: Uint16Array, FP32: Float32Array, FP64: Float64Array,
};
// Seven digits hide the tail that a float32 gains as a double.
const brief = (value) => +value.toPrecision(7);
const exact = (value) => (Number.isSafeInteger(Number(value)) ? Number(value) : value);
const CONVERSIONS = { BOOL: Boolean, UINT64: exact, INT64: exact, FP32: brief, FP16: fromHalf, BF16: fromBrainFloat };

/** Binary outputs get their `data`, as if they had come as JSON. A body that is no JSON becomes an `error`. */
export function readReply(bytes, headers) {
  const jsonLength = headers.get("inference-header-content-length");
  let at = jsonLength === null ? bytes.byteLength : Number(jsonLength);
  const content = parseExactly(new TextDecoder().decode(bytes.slice(0, at)));
  for (const output of jsonLength === null ? [] : (content.outputs ?? [])) {
    const size = output.parameters?.binary_data_size;
    if (size !== undefined) output.data = elementsOf(bytes.slice(at, (at += size)), output.datatype);
  }
  return { content, isBinary: jsonLength !== null };
}

/** Integers that a double cannot hold become BigInts. Python's words for floats, which JSON lacks, stay words. */
function parseExactly(text) {
  const exactly = (_, value, { source } = {}) => (/^-?\d{16,}$/.test(source) ? BigInt(source) : value);
  const quoteWord = (match) => (match.startsWith('"') ? match : `"${match}"`);
  const json = /NaN|Infinity/.test(text) ? text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|NaN|-?Infinity/g, quoteWord) : text;
  try {
    return JSON.parse(json, /[[,]-?\d{16}/.test(json) ? exactly : undefined);
  } catch {
    return { error: text.slice(0, 1000) || "The reply is empty." };
  }
}

function elementsOf(bytes, datatype) {
  if (datatype !== "BYTES") return Array.from(new ARRAYS[datatype](bytes), CONVERSIONS[datatype] ?? Number);
  const [view, decoder, texts] = [new DataView(bytes), new TextDecoder(), []];
  for (let at = 0; at < bytes.byteLength; ) {
    const start = at + 4;
    at = start + view.getUint32(at, true);
    texts.push(decoder.decode(bytes.slice(start, at)));
  }
  return texts;
}

function fromHalf(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, (bits & 1023) / 1024];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return brief(sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14));
}

function fromBrainFloat(bits) {
  return brief(new Float32Array(Uint32Array.of(bits << 16).buffer)[0]);
}
