// Tells Emscripten's linker that the functions of script.cpp come from library/wasm.js.
for (const name of ['text_size', 'take_text', 'send', 'read_file', 'call_gpu', 'machine_bytes']) {
  addToLibrary({[`script_${name}`]: `=Module['script'].${name}`});
}
