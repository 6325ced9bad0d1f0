// Skiff in a browser. This file is the public interface, and the build makes skiff.d.ts of it.

/**
 * @typedef {object} LoadOptions
 * @property {'auto' | 'webgpu' | 'cpu'} [device] The default, 'auto', takes WebGPU if it has a real GPU, and otherwise
 *     the CPU, with the reason in `info.notice`.
 * @property {number} [contextTokens] The longest prompt with its answer. By default 4,096, or the model's own if less.
 * @property {string} [cacheType] Of keys and values, such as 'q8_0' or 'q4_0'. By default 'f16'.
 * @property {number} [batchTokens] How much of a prompt one step takes. By default 64.
 * @property {(share: number) => void} [onProgress] Gets the share of the file that has been read, from 0 to 1.
 * @property {AbortSignal} [signal] Ends the loading.
 */

/**
 * @typedef {object} ModelInfo
 * @property {string} family Such as 'llama'.
 * @property {'webgpu' | 'cpu'} device
 * @property {string} deviceName
 * @property {string} [notice] Why 'auto' took the CPU: a sentence to show to the user.
 * @property {number} contextTokens
 * @property {number} vocabularySize
 */

/**
 * @typedef {object} Message
 * @property {'system' | 'user' | 'assistant'} role
 * @property {string} content
 */

/**
 * @typedef {object} GenerateOptions
 * @property {number} [maxTokens] By default only the context limits them.
 * @property {string[]} [stop] The answer ends before the first of these.
 * @property {number} [temperature] By default 0.8. At 0 the likeliest token is taken.
 * @property {number} [topK] By default 40. 0 keeps all.
 * @property {number} [topP] By default 0.95.
 * @property {number} [minP] By default 0.05.
 * @property {number} [repeatPenalty] For the last 64 tokens. By default 1, which is none.
 * @property {number} [seed] By default random.
 * @property {AbortSignal} [signal] Ends the answer, whose loop then throws the signal's reason.
 */

/**
 * @typedef {object} Piece What one token adds to an answer.
 * @property {string} text It may be empty, and never splits a character.
 * @property {string} reasoning Likewise. Only `chat` parts it from the text.
 * @property {number} generatedTokens So far.
 * @property {Ending} [end] In the last piece.
 */

/**
 * @typedef {object} Ending
 * @property {'complete' | 'stop' | 'maxTokens' | 'contextFull'} reason
 * @property {number} promptTokens
 * @property {number} cachedTokens Of the prompt: those that an earlier call had computed.
 */

/**
 * @typedef {object} Model Answers and logits are computed one after another, in the order in which they begin.
 * @property {Readonly<ModelInfo>} info
 * @property {(messages: Message[], options?: GenerateOptions) => AsyncGenerator<Piece, void>} chat Answers the whole
 *     conversation, through the model's chat template. Leaving the loop cancels it.
 * @property {(prompt: string, options?: GenerateOptions) => AsyncGenerator<Piece, void>} generate Continues a text.
 * @property {(text: string) => Promise<number[]>} tokenize As `generate` does: it adds the tokens that the model wants
 *     around a text, and takes those that the text spells.
 * @property {(tokens: number[]) => Promise<Float32Array[]>} logits A row for each token of one sequence.
 * @property {() => void} dispose Frees all that the model holds. Calls under way, and later ones, fail.
 */

import {Connection} from './connection.js';

const LOAD_OPTIONS = ['device', 'contextTokens', 'cacheType', 'batchTokens', 'onProgress', 'signal'];
const GENERATE_OPTIONS =
  ['maxTokens', 'stop', 'temperature', 'topK', 'topP', 'minP', 'repeatPenalty', 'seed', 'signal'];

/** @param {object} options @param {string[]} known */
function checkNames(options, known) {
  const unknown = Object.keys(options).find((name) => !known.includes(name));
  if (unknown) throw new TypeError(`there is no option '${unknown}': choose from ${known.join(', ')}`);
}

/**
 * Loads a GGUF file into a worker of its own. The file is read a tensor at a time.
 * @param {Blob} file
 * @param {LoadOptions} [options]
 * @returns {Promise<Model>}
 */
export async function load(file, options = {}) {
  if (!(file instanceof Blob)) throw new TypeError('the model must be a File or a Blob');
  checkNames(options, LOAD_OPTIONS);
  const {onProgress, signal, ...settings} = options;
  const worker = new Connection();
  const dispose = () => worker.close(new Error('the model has been disposed of'));

  /**
   * @param {object} input
   * @param {GenerateOptions} options
   * @returns {AsyncGenerator<Piece, void>}
   */
  async function* answer(input, options) {
    checkNames(options, GENERATE_OPTIONS);
    const {signal, ...sampling} = options;
    yield* worker.stream('answer', {...input, ...sampling}, signal);
  }

  try {
    const info = await worker.ask('load', {file, ...settings}, signal, onProgress);
    return {
      info: Object.freeze(info),
      chat: (messages, options = {}) => answer({messages: messages ?? []}, options),
      generate: (prompt, options = {}) => answer({prompt}, options),
      tokenize: (text) => worker.ask('tokenize', {text}),
      logits: (tokens) => worker.ask('logits', {tokens}),
      dispose,
    };
  } catch (error) {
    dispose();
    throw error;
  }
}
