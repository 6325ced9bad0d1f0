// The chat page, answered by a model in this tab.
import {$, count, showError, startConversation, stopAnswer} from './conversation.js';
import {load} from './skiff.js';

/** @type {import('./skiff.js').Model | undefined} */
let model;
/** @type {{file: File, options: object, loading: AbortController} | undefined} */
let opened;

/** @returns {import('./skiff.js').LoadOptions} */
function loadOptions() {
  const contextTokens = $('context-tokens').value ? Number($('context-tokens').value) : undefined;
  return {device: $('device').value, cacheType: $('cache-type').value, contextTokens};
}

/** @param {string} title */
function showModel(title) {
  $('model').textContent = $('model').title = title;
  $('notice').textContent = model?.info.notice ?? '';
  $('notice').hidden = !model?.info.notice;
  $('context').textContent = model ? `Context of ${count(model.info.contextTokens)} tokens` : '';
  $('send').disabled = !model;
}

/** @param {File} file */
async function open(file) {
  stopAnswer();
  opened?.loading.abort();
  model?.dispose();
  model = undefined;
  const options = loadOptions(), loading = new AbortController();
  opened = {file, options, loading};
  showError(null);
  showModel(`Loading ${file.name}…`);
  Object.assign($('loading'), {hidden: false, value: 0});
  try {
    model = await load(file, {...options, signal: loading.signal, onProgress: (share) => ($('loading').value = share)});
    showModel(`${file.name} on ${model.info.device === 'cpu' ? 'the CPU' : 'WebGPU'}: ${model.info.deviceName}`);
    $('welcome').textContent = 'Ask anything. The chat stays in this tab.';
    $('input').focus();
  } catch (error) {
    if (loading.signal.aborted) return;  // another is loading
    showModel('');
    showError(error);
  }
  $('loading').hidden = true;
}

/** @param {{messages: import('./skiff.js').Message[], temperature?: number, signal: AbortSignal}} request */
async function* ask({messages, ...options}) {
  if (!model) throw new Error('no model is open');
  let first;
  for await (const {text, reasoning, generatedTokens: tokens, end} of model.chat(messages, options)) {
    first ??= performance.now();  // that token came from the prompt's last step
    const rate = tokens > 1 ? 1000 * (tokens - 1) / Math.max(performance.now() - first, 1) : 0;
    yield {text, reasoning, tokens, rate, end: end && {...end, cutOff: end.reason === 'contextFull'}};
  }
}

startConversation(ask);
$('pick').onclick = () => $('file').click();
$('file').onchange = () => {
  const [file] = $('file').files;
  $('file').value = '';  // so that the same file can be opened again
  if (file) open(file);
};
document.ondragover = (event) => {
  if (event.dataTransfer?.types.includes('Files')) event.preventDefault();
};
document.ondrop = (event) => {
  const file = event.dataTransfer?.files[0];
  if (!file) return;
  event.preventDefault();
  open(file);
};
$('settings').addEventListener('close', () => {
  if (opened && JSON.stringify(opened.options) !== JSON.stringify(loadOptions())) open(opened.file);
});
