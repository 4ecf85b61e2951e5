// Runs MODEL on the XNNPACK execution provider. FEED and OUTPUTS are JSON files.
// Usage: node xnnpack.cjs PACKAGE_DIRECTORY MODEL FEED OUTPUTS
const fs = require("node:fs");
const [packageDirectory, modelPath, feedPath, outputsPath] = process.argv.slice(2);

// If `fetch` is defined, onnxruntime-web 1.16 passes it the file path of its WebAssembly module.
delete globalThis.fetch;
const ort = require(packageDirectory);
ort.env.wasm.numThreads = 1;
// Only the verbose log reports the placement of each node.
ort.env.logLevel = "verbose";

function readFeed() {
  const serializedFeed = JSON.parse(fs.readFileSync(feedPath));
  const feed = {};
  for (const [name, tensorArguments] of Object.entries(serializedFeed)) {
    feed[name] = new ort.Tensor(...tensorArguments);
  }
  return feed;
}

async function main() {
  const session = await ort.InferenceSession.create(fs.readFileSync(modelPath), {
    executionProviders: ["xnnpack"],
    graphOptimizationLevel: "basic",
    logSeverityLevel: 0,
  });
  const tensors = await session.run(readFeed());
  const outputs = session.outputNames.map((name) => Array.from(tensors[name].data, Number));
  fs.writeFileSync(outputsPath, JSON.stringify(outputs));
}

main().catch((error) => {
  console.error(String(error));
  process.exitCode = 1;
});
