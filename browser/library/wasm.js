// Starts the WebAssembly module, gives it what platform/script.cpp imports, and calls engine/entry.cpp.
// @ts-ignore: Emscripten writes it
import createModule from './engine.js';
import {makeQueue} from './queue.js';

/** @typedef {(request: object) => Promise<{value: any, rows: Uint8Array[]}>} Engine */

// JSPI is applied here and not by Emscripten, so that the same module also runs in browsers without it.
const {Suspending, promising} = /** @type {any} */ (WebAssembly);
export const canSuspend = Boolean(Suspending);

const READ_BYTES = 16 << 20;  // at once, since each read makes a copy
const ASSUMED_GIBIBYTES = 8;  // where the browser does not tell

/** The engine cannot be called again. */
export class FatalError extends Error {}

/** JSON would drop or refuse some values without a word on why. @param {string} name @param {unknown} value */
function forJson(name, value) {
  if (typeof value === 'number' && !Number.isFinite(value)) throw new Error(`'${name}' is ${value}`);
  if (ArrayBuffer.isView(value)) return Array.from(/** @type {Int32Array} */ (value));
  return typeof value === 'string' ? value.toWellFormed() : value;
}

/**
 * @param {Blob} file
 * @param {import('./gpu.js').Gpu | undefined} gpu
 * @param {(bytes: number) => void} onRead Gets how much of the file has been read in all.
 * @returns {Promise<Engine>}
 */
export async function startEngine(file, gpu, onRead) {
  let heldText = new Uint8Array(), readBytes = 0, lastMessage = '';
  /** @type {Uint8Array[]} */
  let parts = [];
  const hold = (/** @type {string} */ text) => (heldText = new TextEncoder().encode(text));
  /** @type {(address: number, count: number) => Uint8Array} Addresses arrive signed. */
  const view = (address, count) => new Uint8Array(module.HEAPU8.buffer, address >>> 0, count);

  /** @param {number} request @param {number} size @param {number} bytes @param {number} count */
  async function callGpu(request, size, bytes, count) {
    const text = new TextDecoder().decode(view(request, size).slice());
    hold(await gpu?.call(text, view(bytes, count)) ?? '-no GPU was chosen');
  }

  /** @param {number} offset @param {number} destination @param {number} count */
  function readFile(offset, destination, count) {
    const part = file.slice(offset, offset + count);
    try {
      for (let done = 0; done < part.size; done += READ_BYTES) {
        const bytes = new Uint8Array(new FileReaderSync().readAsArrayBuffer(part.slice(done, done + READ_BYTES)));
        view(destination, count).set(bytes, done);
        onRead(readBytes += bytes.length);
      }
      return true;
    } catch (error) {
      hold(`the file cannot be read, and may have been changed or moved: ${/** @type {Error} */ (error).message}`);
      return false;
    }
  }

  const script = {
    text_size: () => heldText.length,
    take_text: (/** @type {number} */ destination) => view(destination, heldText.length).set(heldText),
    send: (/** @type {number} */ bytes, /** @type {number} */ count) => parts.push(view(bytes, count).slice()),
    read_file: readFile,
    call_gpu: gpu ? new Suspending(callGpu) : callGpu,
    machine_bytes: () => (/** @type {any} */ (navigator).deviceMemory ?? ASSUMED_GIBIBYTES) * 2 ** 30,
  };
  const printErr = (/** @type {string} */ line) => {
    if (line.includes('\r')) return;  // a progress bar, for a terminal
    if (!line.startsWith('Aborted(')) lastMessage = line;
    console.warn(line);
  };
  const module = await createModule({script, printErr}).catch((/** @type {Error} */ error) => {
    throw new Error(`the engine did not start; it needs engine.wasm, and WebAssembly with SIMD: ${error.message}`);
  });
  const answerRequest = gpu ? promising(module._answer_request) : module._answer_request;

  /** @type {Engine} */
  async function call(request) {
    hold(JSON.stringify(request, forJson));
    parts = [];
    lastMessage = '';
    try {
      await answerRequest();
    } catch (error) {
      throw new FatalError(`the engine stopped: ${lastMessage || error}`);
    }
    const {value, error, fatal} = JSON.parse(new TextDecoder().decode(parts.pop()));
    if (error) throw fatal ? new FatalError(error) : new Error(error);
    return {value, rows: parts.splice(0)};
  }

  // The module has one stack, so a call waits for one that is suspended.
  const inTurn = makeQueue();
  return (request) => inTurn(() => call(request));
}
