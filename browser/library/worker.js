// Holds one model, and serves connection.js.
import {Gpu} from './gpu.js';
import {makeQueue} from './queue.js';
import {canSuspend, FatalError, startEngine} from './wasm.js';

/** @typedef {keyof typeof methods} Method */
/** @typedef {{id: number, piece?: any, value?: any, error?: string, fatal?: boolean}} Reply */
/** @typedef {{send: (piece: any) => void, cancelled: boolean}} Job */

/** @type {import('./wasm.js').Engine} */
let engine;
/** @type {Map<number, Job>} */
const jobs = new Map();
// The cache holds one sequence, so those who use it take turns.
const inTurn = makeQueue();

// A timer would wait for 4 ms.
const pauses = new MessageChannel();
function letMessagesIn() {
  pauses.port2.postMessage(null);
  return new Promise((resolve) => (pauses.port1.onmessage = resolve));
}

/**
 * @param {string} device
 * @returns {Promise<{gpu?: Gpu, notice?: string}>}
 */
async function chooseDevice(device) {
  if (device === 'cpu') return {};
  if (device !== 'auto' && device !== 'webgpu') throw new Error(`unknown device '${device}': use auto, webgpu or cpu`);
  try {
    const gpu = await Gpu.find();
    if (!canSuspend) throw new Error('this browser cannot make WebAssembly wait for WebGPU (it lacks JSPI)');
    if (device === 'auto' && gpu.isSoftware) throw new Error("this browser's WebGPU only imitates a GPU in software");
    return {gpu};
  } catch (error) {
    const {message} = /** @type {Error} */ (error);
    if (device === 'webgpu') throw new Error(`cannot use webgpu: ${message}`);
    return {notice: `The model runs on the CPU, because ${message}.`};
  }
}

const methods = {
  /** @param {{file: Blob, device?: string}} operands @param {Job} job */
  async load({file, device = 'auto', ...options}, job) {
    const {gpu, notice} = await chooseDevice(device);
    engine = await startEngine(file, gpu, (bytes) => job.send(Math.min(bytes / file.size, 1)));
    const name = file instanceof File ? file.name : 'the model';
    const {value} = await engine({...options, method: 'load', name, size: file.size, device: gpu ? 'webgpu' : 'cpu'});
    job.send(1);
    return notice ? {...value, notice} : value;
  },

  /** @param {object} operands */
  tokenize: async (operands) => (await engine({...operands, method: 'tokenize'})).value,

  /** @param {object} operands */
  logits: (operands) => inTurn(async () => {
    const {rows} = await engine({...operands, method: 'logits'});
    return rows.map((row) => new Float32Array(row.buffer));
  }),

  /** @param {object} operands @param {Job} job */
  answer: (operands, job) => inTurn(async () => {
    await engine({...operands, method: 'start'});
    while (!job.cancelled) {
      const {value: piece} = await engine({method: 'step'});
      if (piece.generatedTokens > 0 || piece.end) job.send(piece);
      if (piece.end) return;
      await letMessagesIn();
    }
    await engine({method: 'cancel'});
  }),
};

/** @type {(reply: Reply) => void} */
const reply = (message) => postMessage(message);

onmessage = async (/** @type {MessageEvent<{id: number, method: Method | 'cancel', operands: any}>} */ {data}) => {
  const {id, method, operands} = data;
  if (method === 'cancel') {
    const job = jobs.get(id);
    if (job) job.cancelled = true;
    return;
  }
  /** @type {Job} */
  const job = {send: (piece) => reply({id, piece}), cancelled: false};
  jobs.set(id, job);
  try {
    reply({id, value: await methods[method](operands, job)});
  } catch (error) {
    reply({id, error: /** @type {Error} */ (error).message, fatal: error instanceof FatalError});
  }
  jobs.delete(id);
};
