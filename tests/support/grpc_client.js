// Calls the model FP32, which answers with its input, through @grpc/grpc-js. Prints what it saw as JSON.
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [proto, address] = process.argv.slice(2);
const definition = loader.loadSync(proto, { keepCase: true, includeDirs: [require("path").dirname(proto)] });
const Service = grpc.loadPackageDefinition(definition).inference.GRPCInferenceService;
const connect = (options) => new Service(address, grpc.credentials.createInsecure(), options);

const request = (values, model = "FP32") => ({
  model_name: model,
  inputs: [{ name: "x", datatype: "FP32", shape: [values.length] }],
  raw_input_contents: [Buffer.from(Float32Array.from(values).buffer)],
});
const sum = (reply) => new Float32Array(Uint8Array.from(reply.raw_output_contents[0]).buffer).reduce((a, b) => a + b);

const infer = (client, message) =>
  new Promise((resolve) =>
    client.ModelInfer(message, { deadline: Date.now() + 60000 }, (error, reply) =>
      resolve(error ? [error.code, error.details] : sum(reply)),
    ),
  );

async function main() {
  const client = connect({});
  const zipping = connect({ "grpc.default_compression_algorithm": grpc.compressionAlgorithms.gzip });
  const stream = client.ModelStreamInfer();
  const seen = { streamed: [] };
  [1, 2, 3].forEach((value) => stream.write(request([value])));
  stream.end();
  for await (const reply of stream) seen.streamed.push(sum(reply.infer_response));
  seen.many = await Promise.all(Array.from({ length: 300 }, (_, value) => infer(client, request([value]))));
  seen.large = await infer(client, request(Array(900000).fill(1)));
  seen.zipped = await infer(zipping, request(Array(900000).fill(2)));
  seen.error = await infer(client, request([1], "ä"));
  console.log(JSON.stringify(seen));
  client.close();
  zipping.close();
}

main();
