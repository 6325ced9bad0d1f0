import {element, showMarkdown} from './markdown.js';

const $ = (id) => document.getElementById(id);
const scroller = document.querySelector('main');
const SETTINGS = ['system', 'temperature', 'key'];
const count = (number) => number.toLocaleString('en');

let conversation = JSON.parse(sessionStorage.conversation ?? '[]');
let running = null;  // the AbortController of the answer under way

async function request(path, options = {}) {
  const headers = {'Content-Type': 'application/json'};
  if ($('key').value) headers.Authorization = `Bearer ${$('key').value}`;
  const response = await fetch(path, {...options, headers});
  if (response.ok) return response;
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

function showError(error) {
  $('error').hidden = !error;
  $('error').textContent = error ? `Error: ${error.message}` : '';
  if (error?.status === 401 && !$('settings').open) {
    $('settings').showModal();
    $('key').focus();
  }
}

// Adds the message to the page, and gives a function that shows it again after it has changed.
function showMessage(message) {
  const content = element('div', {className: message.role});
  const reasoning = element('div', {className: 'assistant'});
  const thoughts = element('details', {hidden: true}, element('summary', {}, 'Reasoning'), reasoning);
  const note = element('div', {className: 'note'});
  $('messages').append(element('article', {className: 'message'}, thoughts, content, note));
  const draw = () => {
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
    if (message.role === 'user') content.textContent = message.content;
    else showMarkdown(content, message.content);
    thoughts.hidden = !message.reasoning;
    showMarkdown(reasoning, message.reasoning ?? '');
    note.textContent = message.note ?? '';
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  };
  draw();
  return draw;
}

function showConversation() {
  $('messages').replaceChildren();
  conversation.forEach(showMessage);
  scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  $('send').hidden = Boolean(running);
  $('stop').hidden = !running;
  $('messages').ariaBusy = Boolean(running);
}

function requestBody() {
  const messages = conversation.map(({role, content}) => ({role, content}));
  if ($('system').value) messages.unshift({role: 'system', content: $('system').value});
  const temperature = $('temperature').value === '' ? null : Number($('temperature').value);
  return JSON.stringify({messages, temperature, stream: true, timings_per_token: true});
}

async function streamAnswer(answer, body) {
  const draw = showMessage(answer);
  scroller.scrollTop = scroller.scrollHeight;
  let frame = 0;
  try {
    const response = await request('v1/chat/completions', {method: 'POST', body, signal: running.signal});
    for await (const {choices: [choice], timings} of events(response)) {
      answer.content += choice.delta.content ?? '';
      answer.reasoning += choice.delta.reasoning_content ?? '';
      const speed = `${count(timings.predicted_n)} tokens · ${timings.predicted_per_second.toFixed(1)} tokens/s`;
      $('speed').textContent = timings.predicted_n ? speed : 'Reading the prompt…';
      if (choice.finish_reason) {
        const prompt = `prompt of ${count(timings.prompt_n + timings.cache_n)}, ${count(timings.cache_n)} cached`;
        answer.note = `${speed} · ${prompt}${choice.finish_reason === 'length' ? ' · cut off at the limit' : ''}`;
      }
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(draw);
    }
  } catch (error) {
    answer.note = 'Stopped';
    if (error.name !== 'AbortError') showError(error);
  }
  draw();
}

async function send(text) {
  const chat = conversation;
  const question = {role: 'user', content: text};
  const answer = {role: 'assistant', content: '', reasoning: ''};
  showError(null);
  chat.push(question);
  showMessage(question);
  setRunning(new AbortController());
  await streamAnswer(answer, requestBody());
  if (answer.content || answer.reasoning) {
    chat.push(answer);
  } else if (chat === conversation) {
    // The question goes back, to be sent again.
    chat.pop();
    setInput($('input').value || text);
    showConversation();
  }
  sessionStorage.conversation = JSON.stringify(conversation);
  setRunning(null);
  $('input').focus();
}

function setInput(text) {
  $('input').value = text;
  fitInput();
}

function fitInput() {
  $('input').style.height = 'auto';
  $('input').style.height = `${$('input').scrollHeight + 2}px`;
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

$('composer').onsubmit = (event) => {
  event.preventDefault();
  const text = $('input').value;
  if (running || !text.trim()) return;
  setInput('');
  send(text);
};
$('input').oninput = fitInput;
$('input').onkeydown = (event) => {
  if (event.key === 'Escape') running?.abort();
  if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $('composer').requestSubmit();
};
$('stop').onclick = () => running?.abort();
$('clear').onclick = () => {
  running?.abort();
  conversation = [];
  sessionStorage.removeItem('conversation');
  showConversation();
  $('input').focus();
};
$('open-settings').onclick = () => $('settings').showModal();
$('settings').onclose = () => {
  for (const name of SETTINGS) sessionStorage.setItem(name, $(name).value);
  showModel();
};

for (const name of SETTINGS) $(name).value = sessionStorage.getItem(name) ?? '';
showConversation();
showModel().then(watchCache);
