// Runs small seeded models in TensorFlow.js, and prints their files and results for the tests.
//
//   npm install @tensorflow/tfjs-{core,layers,converter,backend-cpu}@4
//   NODE_PATH=node_modules node tests/support/record_tfjs.js > tests/formats/tfjs/recorded.json

const tf = require("@tensorflow/tfjs-core");
const tfl = require("@tensorflow/tfjs-layers");
const { loadGraphModel } = require("@tensorflow/tfjs-converter");
require("@tensorflow/tfjs-backend-cpu");

let seed = 1;
const uniform = (shape, low, high) => tf.randomUniform(shape, low, high, "float32", seed++);
const base64 = (content) => Buffer.from(content).toString("base64");

function record(model, { weightSpecs, weightData, ...json }) {
  const input = uniform([2, 5, 4, 2], -2, 2);
  const outputs = [model.predict(input)].flat().map((output) => output.arraySync());
  const weightsManifest = [{ paths: [], weights: weightSpecs }];
  return { model: { ...json, weightsManifest }, weights: base64(weightData), input: input.arraySync(), outputs };
}

// With a nested model that is partly frozen, which changes the order in which weights are saved.
async function layersModel() {
  const layers = tfl.layers;
  const pixels = tfl.input({ shape: [5, 4, 2] });
  let x = layers.conv2d({ filters: 2, kernelSize: 2, trainable: false }).apply(pixels);
  x = layers.batchNormalization({ name: "norm" }).apply(x);
  x = layers.separableConv2d({ filters: 2, kernelSize: 2, padding: "same", activation: "relu6" }).apply(x);
  const backbone = tfl.model({ inputs: pixels, outputs: x, name: "backbone" });
  const image = tfl.input({ shape: [5, 4, 2], name: "image" });
  const rows = layers.reshape({ targetShape: [4, 6] }).apply(layers.prelu().apply(backbone.apply(image)));
  const lstm = layers.lstm({ units: 2, returnSequences: true, recurrentInitializer: "zeros" });
  const gru = layers.gru({ units: 2, recurrentInitializer: "zeros" });
  const last = gru.apply(layers.bidirectional({ layer: lstm }).apply(rows));
  const scores = layers.dense({ units: 3, activation: "softmax", name: "scores" }).apply(last);
  const model = tfl.model({ inputs: image, outputs: [scores, rows] });
  return recordWithWeights(model);
}

// Kernels that Keras 1 stored in another order, and a dilation that TensorFlow.js ignores.
async function convolutionsModel() {
  const layers = tfl.layers;
  const image = tfl.input({ shape: [5, 4, 2], name: "image" });
  let x = layers.depthwiseConv2d({ kernelSize: 2, dilationRate: 2, padding: "same" }).apply(image);
  x = layers.conv2dTranspose({ filters: 2, kernelSize: 2 }).apply(x);
  x = layers.upSampling2d({ size: [1, 2] }).apply(x);
  x = layers.conv1d({ filters: 1, kernelSize: 2 }).apply(layers.reshape({ targetShape: [6, 20] }).apply(x));
  return recordWithWeights(tfl.model({ inputs: image, outputs: x }));
}

async function recordWithWeights(model) {
  for (const weight of model.weights) {
    weight.write(uniform(weight.shape, weight.name.includes("variance") ? 0.5 : -1, 1));
  }
  let saved;
  await model.save(tf.io.withSaveHandler((artifacts) => (saved = artifacts)));
  return record(model, saved);
}

// Every fused operator, and every way to store a weight.
async function graphModel() {
  const T = { type: "DT_FLOAT" };
  const dims = (shape) => ({ dim: shape.map((size) => ({ size: String(size) })) });
  const node = [{ name: "image", op: "Placeholder", attr: { dtype: T, shape: { shape: dims([-1, 5, 4, 2]) } } }];
  const weightSpecs = [];
  const chunks = [];
  const add = (name, op, input, attr = {}) => node.push({ name, op, input, attr: { T, ...attr } }) && name;

  function constant(name, shape, values, dtype = "float32", quantization = undefined) {
    const type = dtype === "int32" ? "DT_INT32" : "DT_FLOAT";
    const value = { tensor: { dtype: type, tensorShape: dims(shape) } };
    node.push({ name, op: "Const", attr: { dtype: { type }, value } });
    weightSpecs.push({ name, shape, dtype, ...(quantization && { quantization }) });
    chunks.push(Buffer.from(values.buffer));
    return name;
  }
  const floats = (name, shape) => constant(name, shape, uniform(shape, -1, 1).dataSync());
  const quantized = (name, shape, Type, [low, high], quantization) =>
    constant(name, shape, Type.from(uniform(shape, low, high).dataSync()), "float32", quantization);
  const steps = (count, ...names) => ({ num_args: { i: String(count) }, fused_ops: { list: { s: names.map(base64) } } });
  const window = { strides: { list: { i: ["1", "2", "2", "1"] } }, padding: { s: base64("SAME") } };
  window.dilations = { list: { i: ["1", "1", "1", "1"] } };

  const kernel = quantized("kernel", [2, 2, 2, 3], Uint8Array, [0, 255], { dtype: "uint8", scale: 0.01, min: -1.2 });
  const bias = quantized("bias", [3], Uint16Array, [0, 65535], { dtype: "uint16", scale: 3e-5, min: -1 });
  const slopes = quantized("slopes", [1, 1, 3], Uint16Array, [0x3000, 0x3c00], { dtype: "float16" });
  const outputs = [];
  for (const step of ["Relu", "Relu6", "Elu", "Sigmoid", "LeakyRelu"]) {
    const attr = { ...window, ...steps(1, "BiasAdd", step), leakyrelu_alpha: { f: 0.3 } };
    outputs.push(add(step, "_FusedConv2D", ["image", kernel, bias], attr));
  }
  let x = add("conv", "_FusedConv2D", ["image", kernel, bias, slopes], { ...window, ...steps(2, "BiasAdd", "Prelu") });
  const depthwise = [x, floats("depthwise", [2, 2, 3, 1]), bias];
  x = add("spread", "FusedDepthwiseConv2dNative", depthwise, { ...window, ...steps(1, "BiasAdd") });
  x = add("active", "Prelu", [x, slopes]);
  const shape = constant("shape", [2], Uint8Array.of(0, 14), "int32", { dtype: "uint8", scale: 0.499, min: -1 });
  x = add("flat", "Reshape", [x, shape], { Tshape: { type: "DT_INT32" } });
  const dense = { ...steps(1, "BiasAdd"), transpose_b: { b: true } };
  outputs.unshift(add("scores", "_FusedMatMul", [x, floats("dense", [3, 6]), bias], dense));

  const ends = (names) => Object.fromEntries(names.map((name) => [`${name}:0`, { name: `${name}:0` }]));
  const saved = {
    format: "graph-model",
    signature: { inputs: ends(["image"]), outputs: ends(outputs) },
    modelTopology: { node, versions: { producer: 1395 } },
    weightSpecs,
    weightData: Uint8Array.from(Buffer.concat(chunks)).buffer,
  };
  return record(await loadGraphModel(tf.io.fromMemory(saved)), saved);
}

(async () => {
  const recordings = { layers: await layersModel(), graph: await graphModel(), convolutions: await convolutionsModel() };
  console.log(JSON.stringify(recordings));
})();
