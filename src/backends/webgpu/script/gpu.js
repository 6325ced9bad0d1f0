// ../gpu.h on a browser's WebGPU, for script_gpu.cpp. Objects are known by their numbers. TypeScript has no
// declarations of WebGPU, so its objects are `any`.

/** @typedef {[buffer: number, offset: number, size: number]} Range */

const {GPUBufferUsage, GPUMapMode, GPUShaderStage, navigator} = /** @type {any} */ (globalThis);
const RAISED_LIMITS = [
  'maxBufferSize', 'maxStorageBufferBindingSize', 'maxUniformBufferBindingSize', 'maxStorageBuffersPerShaderStage',
  'maxUniformBuffersPerShaderStage', 'maxComputeWorkgroupStorageSize', 'maxComputeInvocationsPerWorkgroup',
  'maxComputeWorkgroupSizeX',
];
const ERROR_SCOPES = ['validation', 'internal', 'out-of-memory'];
const BINDING_TYPES = ['read-only-storage', 'storage', 'uniform'];  // by WgslBinding::Kind

export class Gpu {
  /** @type {any} */ #adapter;
  /** @type {any} */ #device;
  /** @type {any} */ #staging;
  /** @type {Map<number, any>} */ #objects = new Map();
  /** @type {Error | undefined} */ #loss;
  /** Whether a compiler's warning fails a kernel. */
  refusesWarnings = false;

  /** Fails with the reason if the browser has no adapter. */
  static async find() {
    if (!isSecureContext) throw new Error('WebGPU needs a page from https: or localhost');
    if (!navigator.gpu) throw new Error('this browser has no WebGPU');
    const gpu = new Gpu();
    gpu.#adapter = await navigator.gpu.requestAdapter({powerPreference: 'high-performance'});
    if (!gpu.#adapter) throw new Error("this browser's WebGPU finds no GPU that it may use");
    return gpu;
  }

  get isSoftware() {
    const {isFallbackAdapter, architecture} = this.#adapter.info;
    return Boolean(isFallbackAdapter) || architecture === 'swiftshader';
  }

  /**
   * Gives "+" and the result, or "-" and the reason.
   * @param {string} request A method's name and its operands, as a JSON array.
   * @param {Uint8Array} bytes Its last operand.
   */
  async call(request, bytes) {
    try {
      if (this.#loss) throw this.#loss;
      const [method, ...operands] = JSON.parse(request);
      return `+${(await /** @type {any} */ (this)[method](...operands, bytes)) ?? ''}`;
    } catch (error) {
      return `-${(this.#loss ?? /** @type {Error} */ (error)).message.replace(/\s+/g, ' ').trim()}`;
    }
  }

  describe() {
    const {limits, info, features} = this.#adapter;
    // Browsers do not say whether a GPU is discrete, and only this vendor makes little else.
    const kind = this.isSoftware ? 'software' : info.vendor === 'nvidia' ? 'discrete' : 'integrated';
    return [
      kind,
      ...(features.has('subgroups') ? [info.subgroupMinSize, info.subgroupMaxSize] : [1, 1]),
      Number(navigator.gpu.wgslLanguageFeatures.has('packed_4x8_integer_dot_product')),
      Math.min(limits.maxStorageBufferBindingSize, limits.maxBufferSize),
      Math.min(limits.maxUniformBufferBindingSize, 65536),
      Math.min(limits.maxStorageBuffersPerShaderStage, 256),
      Math.min(limits.maxUniformBuffersPerShaderStage, 256),
      limits.maxComputeWorkgroupStorageSize,
      Math.min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
      info.description || `${info.vendor} ${info.architecture}`.trim() || 'a GPU',
    ].join(' ');
  }

  async open() {
    const {limits, features} = this.#adapter;
    this.#device = await this.#adapter.requestDevice({
      requiredFeatures: features.has('subgroups') ? ['subgroups'] : [],
      requiredLimits: Object.fromEntries(RAISED_LIMITS.map((name) => [name, limits[name]])),
    });
    this.#device.lost.then((/** @type {{message: string}} */ {message}) => {
      this.#loss = new Error(`the device was lost, so the model must be loaded again: ${message}`);
    });
    for (const scope of ERROR_SCOPES) this.#device.pushErrorScope(scope);
  }

  // Asking takes a trip to the GPU's process, so calls that only queue work leave their errors to the next that waits.
  async #reportErrors() {
    const asked = ERROR_SCOPES.map(() => this.#device.popErrorScope());
    for (const scope of ERROR_SCOPES) this.#device.pushErrorScope(scope);
    const [outOfMemory, internal, invalid] = await Promise.all(asked);
    if (this.#loss) throw this.#loss;
    if (outOfMemory) throw new Error('the device ran out of memory');
    if (internal ?? invalid) throw new Error(`WebGPU refused it: ${(internal ?? invalid).message}`);
  }

  /** @param {number} id @param {number} size */
  async createBuffer(id, size) {
    const {STORAGE, UNIFORM, COPY_SRC, COPY_DST} = GPUBufferUsage;
    this.#objects.set(id, this.#device.createBuffer({size, usage: STORAGE | UNIFORM | COPY_SRC | COPY_DST}));
    await this.#reportErrors();
  }

  /** @param {number} id @param {number[]} kinds @param {Uint8Array} source */
  async compile(id, kinds, source) {
    const module = this.#device.createShaderModule({code: new TextDecoder().decode(source.slice())});
    const refusal = await this.#reportErrors().catch((error) => error);  // the compiler's own words come first
    for (const {type, lineNum, message} of (await module.getCompilationInfo()).messages) {
      if (type === 'error' || this.refusesWarnings) throw new Error(`${type} in line ${lineNum}: ${message}`);
    }
    if (refusal) throw refusal;
    const visibility = GPUShaderStage.COMPUTE;
    const group = this.#device.createBindGroupLayout({
      entries: kinds.map((kind, binding) => ({binding, visibility, buffer: {type: BINDING_TYPES[kind]}})),
    });
    const layout = this.#device.createPipelineLayout({bindGroupLayouts: [group]});
    const pipeline = await this.#device.createComputePipelineAsync({layout, compute: {module}});
    this.#objects.set(id, {group, pipeline});
  }

  /** @param {number} id @param {number} kernel @param {Range[]} ranges */
  bind(id, kernel, ranges) {
    const entries = ranges.map(([buffer, offset, size], binding) =>
      ({binding, resource: {buffer: this.#objects.get(buffer), offset, size}}));
    this.#objects.set(id, this.#device.createBindGroup({layout: this.#objects.get(kernel).group, entries}));
  }

  /** @param {Range} destination @param {Uint8Array} bytes */
  write([buffer, offset], bytes) {
    this.#device.queue.writeBuffer(this.#objects.get(buffer), offset, bytes);
  }

  /** @param {(encoder: any) => void} encode */
  #submit(encode) {
    const encoder = this.#device.createCommandEncoder();
    encode(encoder);
    this.#device.queue.submit([encoder.finish()]);
  }

  /** @param {Range} destination @param {Range} source */
  copy([to, toOffset], [from, offset, size]) {
    this.#submit((it) => it.copyBufferToBuffer(this.#objects.get(from), offset, this.#objects.get(to), toOffset, size));
  }

  /** @param {number[][]} dispatches */
  run(dispatches) {
    this.#submit((encoder) => {
      const pass = encoder.beginComputePass();
      for (const [kernel, group, ...workgroups] of dispatches) {
        pass.setPipeline(this.#objects.get(kernel).pipeline);
        pass.setBindGroup(0, this.#objects.get(group));
        pass.dispatchWorkgroups(...workgroups);
      }
      pass.end();
    });
  }

  /** @param {Range} source @param {Uint8Array} destination */
  async read([buffer, offset, size], destination) {
    if (!(this.#staging?.size >= size)) {
      this.#staging?.destroy();
      this.#staging = this.#device.createBuffer({size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST});
    }
    const staging = this.#staging;
    this.#submit((it) => it.copyBufferToBuffer(this.#objects.get(buffer), offset, staging, 0, size));
    const outcomes = await Promise.allSettled([this.#reportErrors(), staging.mapAsync(GPUMapMode.READ, 0, size)]);
    const failure = outcomes.find((outcome) => outcome.status === 'rejected');
    if (failure) {
      staging.destroy();
      this.#staging = undefined;
      throw failure.reason;
    }
    destination.set(new Uint8Array(staging.getMappedRange(0, size)));
    staging.unmap();
  }

  async wait() {
    await Promise.all([this.#reportErrors(), this.#device.queue.onSubmittedWorkDone()]);
  }

  /** @param {number} id */
  release(id) {
    this.#objects.get(id)?.destroy?.();  // or a buffer's memory would wait for the garbage collector
    this.#objects.delete(id);
  }
}
