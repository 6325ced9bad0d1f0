// Markdown to DOM nodes. Text only ever becomes text nodes, so HTML in it stays text. Images become links, since
// loading one would tell its site about the chat. Unfinished constructs render sensibly, as streaming needs.

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-:| ]+$/;
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<ticks>`{1,3})(?<code>.+?)\k<ticks>/,
  /\*\*(?<strong>\S.*?)\*\*(?!\*)/,
  /\*(?<em>[^\s*](?:[^*\n]*[^\s*])?)\*/,
  /\b_(?<em2>[^\s_][^_\n]*)_\b/,
  /~~(?<del>.+?)~~/,
  /!?\[(?<label>[^[\]\n]*)\]\((?<target>[^\s()]+(?:\([^\s()]*\))?)\)/,
  /(?<url>https?:\/\/[^\s<>]*[^\s<>.,;:!?)"'*])/,
].map((pattern) => pattern.source).join('|'), 'g');

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function link(target, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return element('a', {href: target, title: target, target: '_blank', rel: 'noopener noreferrer'}, ...children);
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const {0: source, index, groups: found} of text.matchAll(INLINE)) {
    const inside = (part) => inline(part, depth + 1);
    nodes.push(text.slice(done, index));
    done = index + source.length;
    if (found.escaped) nodes.push(found.escaped);
    else if (found.code) nodes.push(element('code', {}, found.code));
    else if (found.strong) nodes.push(element('strong', {}, ...inside(found.strong)));
    else if (found.del) nodes.push(element('del', {}, ...inside(found.del)));
    else if (found.target) nodes.push(link(found.target, found.label ? inside(found.label) : [found.target], source));
    else if (found.url) nodes.push(link(found.url, [found.url], source));
    else nodes.push(element('em', {}, ...inside(found.em ?? found.em2)));
  }
  return [...nodes, text.slice(done)];
}

// The readers below each take their lines off the front of `lines`.

function takeWhile(lines, belongs) {
  const end = lines.findIndex((line) => !belongs(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function codeBlock(lines) {
  const [opening, fence, language] = lines.shift().match(FENCE);
  const indent = new RegExp(`^ {0,${opening.search(/\S/)}}`);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const code = takeWhile(lines, (line) => !closes(line)).map((line) => line.replace(indent, '')).join('\n');
  lines.shift();
  const copy = element('button', {type: 'button', hidden: !navigator.clipboard}, 'Copy');
  copy.onclick = () => navigator.clipboard.writeText(code).then(() => (copy.textContent = 'Copied'));
  return element('div', {className: 'code'}, element('div', {}, element('span', {}, language.trim()), copy),
                 element('pre', {}, element('code', {}, code)));
}

function list(lines, depth) {
  const isNumbered = (line) => /\d/.test(line.match(ITEM)[2]);
  const numbered = isNumbered(lines[0]);
  const node = numbered ? element('ol', {start: parseInt(lines[0], 10)}) : element('ul');
  while (ITEM.test(lines[0] ?? '') && isNumbered(lines[0]) === numbered) {
    const [marker, indent] = lines[0].match(ITEM);
    const first = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) > indent.length);
    const outdented = rest.map((line) => line.slice(Math.min(marker.length, line.search(/\S|$/))));
    node.append(element('li', {}, ...blocks([first, ...outdented], depth + 1)));
  }
  return node;
}

function table(lines) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, '').split(/(?<!\\)\|/);
    return element('tr', {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  const [head] = lines.splice(0, 2);
  const body = takeWhile(lines, (line) => line.includes('|')).map((line) => row(line, 'td'));
  return element('div', {className: 'table'}, element('table', {}, row(head, 'th'), ...body));
}

const startsTable = (lines) => lines[0].includes('|') && TABLE_RULE.test(lines[1] ?? '');

function paragraph(lines) {
  const own = [lines.shift()];
  const goesOn = () => lines[0]?.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(lines[0]));
  while (goesOn() && !startsTable(lines)) own.push(lines.shift());
  return element('p', {}, ...inline(own.join('\n')));
}

function block(lines, depth) {
  if (FENCE.test(lines[0])) return codeBlock(lines);
  if (HEADING.test(lines[0])) {
    const [, marks, title] = lines.shift().match(HEADING);
    return element(`h${marks.length}`, {}, ...inline(title));
  }
  if (RULE.test(lines[0])) {
    lines.shift();
    return element('hr');
  }
  if (depth < MAX_DEPTH && QUOTE.test(lines[0])) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ''));
    return element('blockquote', {}, ...blocks(quoted, depth + 1));
  }
  if (depth < MAX_DEPTH && ITEM.test(lines[0])) return list(lines, depth);
  return startsTable(lines) ? table(lines) : paragraph(lines);
}

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

// Nodes that have not changed stay, and with them the reader's selection.
export function showMarkdown(container, text) {
  const fresh = blocks(text.split(/\r?\n/), 0);
  let kept = 0;
  while (kept < fresh.length && container.childNodes[kept]?.isEqualNode(fresh[kept])) kept++;
  while (container.childNodes.length > kept) container.lastChild.remove();
  container.append(...fresh.slice(kept));
}
