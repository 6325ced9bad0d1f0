"""Two turns of `run` through the families' published templates, with models that recite answers as theirs would."""

import pytest

from harness import ROOT, prompt_tokens, skiff
from tiny_models import END, VOCABULARY, byte_pieces, weights_with_successors, write_model

TEMPLATES = ROOT.parent / "shared/templates"
THOUGHT = "<think>\nHm.\n</think>\n\n"
ANALYSIS = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant"]

# What the model generates, and what is shown before "Hi.".
CHATS = {
    "openai-gpt-oss-120b": ([*ANALYSIS, "<|channel|>", "final", "<|message|>", "Hi.", "<|return|>"], THOUGHT),
    "google-gemma-4-31B-it": (["<|channel>", "thought", "\n", "Hm.\n", "<channel|>", "Hi.", "<turn|>"], THOUGHT),
    "microsoft-Phi-3.5-mini-instruct": (["Hi.", "<|end|>"], ""),
    "Mistral-Small-3.2-24B-Instruct-2506": (["Hi.", "</s>"], ""),
    "deepseek-ai-DeepSeek-V3.1": (["Hi.", "<｜end▁of▁sentence｜>"], ""),
    "Qwen-Qwen3-0.6B": ([" <think>\nHm.\n</think>\n\n", "Hi.", "<|im_end|>"], " " + THOUGHT),
}


def reciting_model(path, script, markers):
    """It answers any prompt with the script, each part of which is a token of its own."""
    spelling = byte_pieces()
    parts = [part if part in markers else "".join(spelling[byte] for byte in part.encode()) for part in script]
    first = VOCABULARY + len(markers)
    successors = [first] * first + [*range(first + 1, first + len(script)), END]
    return write_model(path, weights_with_successors(successors), context=4096, more_pieces=[*markers, *parts])


@pytest.mark.parametrize("name", CHATS)
def test_reasoning_is_shown_apart_and_not_sent_again(tmp_path, name):
    if not TEMPLATES.exists():
        pytest.skip(f"{TEMPLATES} is not there")
    script, thought = CHATS[name]
    markers = sorted({part for part in script if part.startswith("<")})

    def chat(parts, *flags):
        model = reciting_model(tmp_path / "a.gguf", parts, markers)
        template = ["--chat-template-file", TEMPLATES / f"{name}.jinja"]
        return skiff("run", "-m", model, *template, "-sys", "Be brief", "-cnv", "-n", 20, *flags, stdin="one\ntwo\n")

    plain, whole, shown = chat(script[-2:]), chat(script), chat(script, "-sp")
    assert whole.stdout == 2 * f"{thought}Hi.\n"
    assert shown.stdout == 2 * ("".join(script[:-1]) + "\n")
    assert prompt_tokens(whole) == prompt_tokens(shown) == prompt_tokens(plain)
