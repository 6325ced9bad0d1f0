import {$, count, showError, startConversation} from './conversation.js';

async function request(path, options = {}) {
  const headers = {'Content-Type': 'application/json'};
  if ($('key').value) headers.Authorization = `Bearer ${$('key').value}`;
  const response = await fetch(path, {...options, headers});
  if (response.ok) return response;
  if (response.status === 401 && path !== 'metrics' && !$('settings').open) {
    $('settings').showModal();
    $('key').focus();
  }
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.error?.message ?? `status ${response.status}`), {status: response.status});
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = '';
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split('\n');
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith('data: '))) {
      if (line === 'data: [DONE]') return;
      const event = JSON.parse(line.slice('data: '.length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error('the connection ended within the answer');
}

async function* ask({messages, temperature, signal}) {
  const body = JSON.stringify({messages, temperature, stream: true, timings_per_token: true});
  const response = await request('v1/chat/completions', {method: 'POST', body, signal});
  for await (const {choices: [{delta, finish_reason: reason}], timings} of events(response)) {
    const promptTokens = timings.prompt_n + timings.cache_n;
    yield {
      text: delta.content ?? '',
      reasoning: delta.reasoning_content ?? '',
      tokens: timings.predicted_n,
      rate: timings.predicted_per_second,
      end: reason && {promptTokens, cachedTokens: timings.cache_n, cutOff: reason === 'length'},
    };
  }
}

async function showModel() {
  try {
    const properties = await (await request('props')).json();
    $('model').textContent = `${properties.model_alias} on ${properties.device}`;
    showError(null);
  } catch (error) {
    showError(error);
    if (error.status === 503) setTimeout(showModel, 1000);
  }
}

async function watchCache() {
  if (!document.hidden && $('model').textContent) {
    const text = await request('metrics').then((response) => response.text(), () => '');
    const metric = (name) => Number(text.match(new RegExp(`^${name} (.*)$`, 'm'))?.[1]);
    const [used, size] = [metric('llamacpp:kv_cache_tokens'), metric('skiff:cache_size_tokens')];
    $('cache').value = used / size || 0;
    $('cache-text').textContent = size ? `${count(used)} of ${count(size)} tokens in use` : '';
  }
  setTimeout(watchCache, 1000);
}

startConversation(ask);
$('settings').addEventListener('close', showModel);
showModel().then(watchCache);
