// The conversation and its form, whatever answers it: the server's page and the browser's both use it.
import {element, showMarkdown} from './markdown.js';

export const $ = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString('en');
const scroller = document.querySelector('main');

let conversation = JSON.parse(sessionStorage.conversation ?? '[]');
let running = null;  // the AbortController of the answer under way

export function showError(error) {
  $('error').hidden = !error;
  $('error').textContent = error ? `Error: ${error.message}` : '';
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

function request() {
  const messages = conversation.map(({role, content}) => ({role, content}));
  if ($('system').value) messages.unshift({role: 'system', content: $('system').value});
  const temperature = $('temperature').value === '' ? undefined : Number($('temperature').value);
  return {messages, temperature, signal: running.signal};
}

async function streamAnswer(answer, pieces) {
  const draw = showMessage(answer);
  scroller.scrollTop = scroller.scrollHeight;
  let frame = 0;
  $('speed').textContent = 'Reading the prompt…';
  try {
    for await (const {text, reasoning, tokens, rate, end} of pieces) {
      answer.content += text;
      answer.reasoning += reasoning;
      const speed = `${count(tokens)} tokens · ${rate.toFixed(1)} tokens/s`;
      if (tokens) $('speed').textContent = speed;
      if (end) {
        const prompt = `prompt of ${count(end.promptTokens)}, ${count(end.cachedTokens)} cached`;
        answer.note = `${speed} · ${prompt}${end.cutOff ? ' · cut off at the limit' : ''}`;
      }
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(draw);
    }
  } catch (error) {
    answer.note = 'Stopped';
    $('speed').textContent = '';
    if (error.name !== 'AbortError') showError(error);
  }
  draw();
}

async function send(text, ask) {
  const chat = conversation;
  const question = {role: 'user', content: text};
  const answer = {role: 'assistant', content: '', reasoning: ''};
  showError(null);
  chat.push(question);
  showMessage(question);
  setRunning(new AbortController());
  await streamAnswer(answer, ask(request()));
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

export const stopAnswer = () => running?.abort();

// ask({messages, temperature, signal}) yields {text, reasoning, tokens, rate, end}, where only the last has an end:
// {promptTokens, cachedTokens, cutOff}. The dialog's fields last as long as the tab.
export function startConversation(ask) {
  $('composer').onsubmit = (event) => {
    event.preventDefault();
    const text = $('input').value;
    if (running || $('send').disabled || !text.trim()) return;
    setInput('');
    send(text, ask);
  };
  $('input').oninput = fitInput;
  $('input').onkeydown = (event) => {
    if (event.key === 'Escape') stopAnswer();
    if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $('composer').requestSubmit();
  };
  $('stop').onclick = stopAnswer;
  $('clear').onclick = () => {
    stopAnswer();
    conversation = [];
    sessionStorage.removeItem('conversation');
    showConversation();
    $('input').focus();
  };
  $('open-settings').onclick = () => $('settings').showModal();

  const fields = $('settings').querySelectorAll('[id]');
  $('settings').onclose = () => fields.forEach(({id, value}) => sessionStorage.setItem(id, value));
  for (const field of fields) field.value = sessionStorage.getItem(field.id) ?? field.value;
  showConversation();
}
