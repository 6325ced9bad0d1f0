"""A scripted model for the server's tests, and ways to ask it."""

import time

import httpx

from harness import SKIFF
from serving import PATIENCE, Server
from tiny_models import END, SCRIPT, VOCABULARY, byte_pieces, weights_with_successors, write_model

# A message "!x" makes the prompt end in x. What follows each of these letters:
SCRIPTS = {
    "\n": [*SCRIPT.encode()],
    "T": [
        "<think>Look ",
        "it up.</think>I will",
        " check.",
        '<tool_call>\n{"name": "weather", "arguments": {"ci',
        'ty": "Par',
        'is"}}\n</tool_call>',
        '\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_',
        "call>",
    ],
    "M": [
        "<think>A little *thought*.</think>## Boats\n\nA **skiff** is *small*, see [this](https://example.org/a).\n\n",
        "1. Row\n   - with `oars`\n2. Sail\n\n| Boat | Crew |\n|---|---|\n| Skiff | 2 |\n\n",
        "```html\n<b>code</b>\n```\n\n> <img src=x onerror=\"document.title='owned'\"> ",
        "<script>document.title='owned'</script> [bad](javascript:alert(1)) ![picture](https://example.org/b.png)",
    ],
    "J": [ord("{")],  # or the model might begin to reason, and never end
    "U": [0xF0, 0x9F, 0x98, 0x80],
    "X": [0x41, 0xFF, 0x42],
    "Y": [0xE2, 0x82],
}
ENDLESS = "!z"
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}"
    "<|begin|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ note }}<|begin|>assistant\n"
    "{% if messages[-1].content.startswith('!') %}{{ messages[-1].content[1] }}{% endif %}{% endif %}"
)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


def write_agent_model(path):
    """Any token that no script has is followed by itself, for ever."""
    texts = [piece for script in SCRIPTS.values() for piece in script if isinstance(piece, str)]
    pieces = [*INFILL, *("".join(byte_pieces()[byte] for byte in text.encode()) for text in texts)]
    following = {VOCABULARY + 2: ord("H")}
    for letter, script in SCRIPTS.items():
        tokens = [VOCABULARY + len(INFILL) + texts.index(piece) if piece in texts else piece for piece in script]
        following |= zip([ord(letter), *tokens], [*tokens, END], strict=True)
    weights = weights_with_successors([following.get(token, token) for token in range(VOCABULARY + len(pieces))])
    return write_model(path, weights, template=TEMPLATE, context=1 << 20, more_pieces=pieces)


def serve(*flags, env=None):
    return Server(SKIFF, ["-t", 1, "-dev", "cpu", *flags], env)


def user(text):
    return [{"role": "user", "content": text}]


HTTP = httpx.Client(timeout=PATIENCE, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def post(server, path, body=None, **options):
    return HTTP.post(server.url + path, json=body, **options)


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.01)
    return result
