// src/backends/webgpu/gpu.h on a browser's WebGPU. Objects are known by their numbers.
globalThis.gpu = {
  objects: new Map(),

  async open() {
    const adapter = await navigator.gpu.requestAdapter();
    const { limits, info } = adapter;
    const names = ["maxStorageBufferBindingSize", "maxUniformBufferBindingSize", "maxStorageBuffersPerShaderStage",
      "maxUniformBuffersPerShaderStage", "maxComputeWorkgroupStorageSize", "maxComputeInvocationsPerWorkgroup"];
    const raised = [...names, "maxBufferSize", "maxComputeWorkgroupSizeX"];
    const hasSubgroups = adapter.features.has("subgroups");
    this.device = await adapter.requestDevice({
      requiredFeatures: hasSubgroups ? ["subgroups"] : [],
      requiredLimits: Object.fromEntries(raised.map(name => [name, limits[name]])),
    });
    const sizes = hasSubgroups ? [info.subgroupMinSize, info.subgroupMaxSize] : [1, 1];
    return [...sizes, ...names.map(name => limits[name]), info.architecture].join(" ");
  },

  // Gives "+" and the result, or "-" and the reason. Bytes travel as base64.
  async call(name, ...operands) {
    try {
      const device = this.device;
      device?.pushErrorScope("validation");
      const result = await this[name](...operands);
      const error = await device?.popErrorScope();
      if (error) throw error;
      return "+" + (result ?? "");
    } catch (error) {
      return "-" + error.message.replace(/["\\\s]+/g, " ");
    }
  },

  createBuffer(id, size) {
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    this.objects.set(id, this.device.createBuffer({ size, usage: STORAGE | UNIFORM | COPY_SRC | COPY_DST }));
  },

  async compile(id, source, kinds) {
    const module = this.device.createShaderModule({ code: atob(source) });
    const [message] = (await module.getCompilationInfo()).messages;
    if (message) throw new Error(`${message.type} in line ${message.lineNum}: ${message.message}`);
    const types = ["read-only-storage", "storage", "uniform"];
    const visibility = GPUShaderStage.COMPUTE;
    const group = this.device.createBindGroupLayout({
      entries: kinds.map((kind, binding) => ({ binding, visibility, buffer: { type: types[kind] } })),
    });
    const layout = this.device.createPipelineLayout({ bindGroupLayouts: [group] });
    this.objects.set(id, await this.device.createComputePipelineAsync({ layout, compute: { module } }));
  },

  bind(id, pipeline, ranges) {
    const entries = ranges.map(([buffer, offset, size], binding) =>
      ({ binding, resource: { buffer: this.objects.get(buffer), offset, size } }));
    const layout = this.objects.get(pipeline).getBindGroupLayout(0);
    this.objects.set(id, this.device.createBindGroup({ layout, entries }));
  },

  write([buffer, offset], bytes) {
    this.device.queue.writeBuffer(this.objects.get(buffer), offset, Uint8Array.fromBase64(bytes));
  },

  submit(encode) {
    const encoder = this.device.createCommandEncoder();
    encode(encoder);
    this.device.queue.submit([encoder.finish()]);
  },

  copy([to, toOffset], [from, offset, size]) {
    this.submit(it => it.copyBufferToBuffer(this.objects.get(from), offset, this.objects.get(to), toOffset, size));
  },

  run(dispatches) {
    this.submit(encoder => {
      const pass = encoder.beginComputePass();
      for (const [pipeline, group, ...workgroups] of dispatches) {
        pass.setPipeline(this.objects.get(pipeline));
        pass.setBindGroup(0, this.objects.get(group));
        pass.dispatchWorkgroups(...workgroups);
      }
      pass.end();
    });
  },

  async read([buffer, offset, size]) {
    const staging = this.device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    this.submit(it => it.copyBufferToBuffer(this.objects.get(buffer), offset, staging, 0, size));
    await staging.mapAsync(GPUMapMode.READ);
    const bytes = new Uint8Array(staging.getMappedRange()).toBase64();
    staging.destroy();
    return bytes;
  },

  wait() { return this.device.queue.onSubmittedWorkDone(); },

  release(id) { this.objects.delete(id); },
};
