// Reads one epoch of a loader with nothing but Node 18 or newer, and prints a line of JSON for each batch.
//
//   node examples/read_stream.mjs http://127.0.0.1:8000 demo-train '{"batch_size": 64}'
//
// docs/http-api.md describes the format.

import { setTimeout as sleep } from "node:timers/promises";

const FORMAT = "dataservice/1";
const RETRIES = 10;
// F16 and BF16 stay as their bits, and C64 as pairs of floats.
const ARRAYS = {
  BOOL: Uint8Array, U8: Uint8Array, U16: Uint16Array, U32: Uint32Array, U64: BigUint64Array,
  I8: Int8Array, I16: Int16Array, I32: Int32Array, I64: BigInt64Array,
  F16: Uint16Array, BF16: Uint16Array, F32: Float32Array, F64: Float64Array, C64: Float32Array,
};

/** The server's own answer, which asking again would not change. */
class Refusal extends Error {}
const failure = ({ error, detail }) => new (error === "Unavailable" ? Error : Refusal)(`${error}: ${detail}`);

/** Yield the frames of a response: safetensors files, end to end. Only the caller knows where they should stop. */
async function* frames(body) {
  const reader = body.getReader();
  let rest = new Uint8Array();
  async function take(size) {
    const out = new Uint8Array(size);
    for (let filled = 0; filled < size; ) {
      if (!rest.length) rest = (await reader.read()).value;
      if (!rest) throw new Error("the stream was cut");
      const piece = rest.subarray(0, size - filled);
      out.set(piece, filled);
      filled += piece.length;
      rest = rest.subarray(piece.length);
    }
    return out.buffer;
  }
  try {
    while (true) {
      const headerSize = Number(new DataView(await take(8)).getBigUint64(0, true));
      const { __metadata__: metadata, ...entries } = JSON.parse(new TextDecoder().decode(await take(headerSize)));
      if (metadata.format !== FORMAT) throw new Refusal(`the format is ${metadata.format}, not ${FORMAT}`);
      const data = await take(Math.max(0, ...Object.values(entries).map((entry) => entry.data_offsets[1])));
      const tensors = new Map();
      for (const [name, { dtype, shape, data_offsets: [start, end] }] of Object.entries(entries)) {
        const Values = ARRAYS[dtype];
        tensors.set(name, { dtype, shape, data: new Values(data, start, (end - start) / Values.BYTES_PER_ELEMENT) });
      }
      yield { kind: metadata.kind, info: JSON.parse(metadata.info), tree: metadata.batch, tensors };
    }
  } finally {
    await reader.cancel().catch(() => {});
  }
}

/** Rebuild a batch from its tree and its tensors. */
function unpack(node, tensors) {
  const part = (item) => unpack(item, tensors);
  if (Array.isArray(node)) return node.map(part);
  if (node === null || typeof node !== "object") return node;
  if ("tensor" in node) return { ...tensors.get(node.tensor), ...(node.dtype && { dtype: node.dtype, shape: node.shape }) };
  if ("dict" in node) return Object.fromEntries(Object.entries(node.dict).map(([key, item]) => [key, part(item)]));
  if ("items" in node) return new Map(part(node.items));
  if ("tuple" in node) return part(node.tuple);
  if ("bytes" in node) return tensors.get(node.bytes).data;
  if ("scalar" in node) return part(node.scalar);
  return { inf: Infinity, "-inf": -Infinity, nan: NaN }[node.float];
}

/** Yield one epoch's batches. After a cut, ask again from the end of the last one, so none is lost or repeated. */
async function* batches(url, request, token) {
  const cursor = { epoch: 0, offset: 0, ...request };
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  let spec;
  for (let failures = 0; ; await sleep(Math.min(5000, 50 * 2 ** failures))) {
    try {
      const reply = await fetch(`${url}/stream`, { method: "POST", headers, body: JSON.stringify(cursor) });
      if (!reply.ok) throw failure(await reply.json());
      for await (const { kind, info, tree, tensors } of frames(reply.body)) {
        if (kind === "error") throw failure(info);
        if (kind === "end") return;
        if (kind === "open") {
          if ((spec ??= info.spec) !== info.spec) throw new Refusal("the loader was redefined while it was being read");
          Object.assign(cursor, { fingerprint: info.fingerprint, version: info.version, offset: info.offset });
        } else if (kind === "batch") {
          [cursor.offset, failures] = [info.end, 0];
          const indices = Array.from(tensors.get("__indices__").data, Number);
          const valid = Array.from(tensors.get("__valid__").data, Boolean);
          yield { step: info.step, indices, valid, batch: unpack(JSON.parse(tree), tensors) };
        }
      }
    } catch (error) {
      if (error instanceof Refusal || ++failures > RETRIES) throw error;
    }
  }
}

/** Print each array as the sum of its values. */
const summed = (key, value) =>
  ArrayBuffer.isView(value) ? value.reduce((sum, number) => sum + Number(number), 0) : value instanceof Map ? [...value] : value;

const [url = "http://127.0.0.1:8000", loader = "demo-train", options = "{}"] = process.argv.slice(2);
try {
  for await (const step of batches(url, { loader, options: JSON.parse(options) }, process.env.DATASERVICE_TOKEN)) {
    console.log(JSON.stringify(step, summed));
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
