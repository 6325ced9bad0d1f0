import re

from harness import refusal, skiff
from tiny_models import scripted_weights, write_model

TEXT = "A prompt that is longer than one page of the cache, and goes on for a little while yet."


def completion(model, path, text=TEXT):
    return ["run", "-m", model, "-no-cnv", "--temp", 0, "--ignore-eos", "-n", 5, "--prompt-cache", path, "-p", text]


def cached(result):
    return [int(count or 0) for count in re.findall(r"prompt: \d+ tokens(?: \((\d+) cached)?", result.stderr)]


def test_the_next_run_computes_only_what_is_new(tmp_path, model, device):
    run = [*completion(model, tmp_path / "state"), "-dev", device]
    cold, warm = skiff(*run), skiff(*run)
    assert (cached(cold), cached(warm)) == ([0], [len(TEXT)])
    assert warm.stdout == cold.stdout
    assert cached(skiff(*completion(model, tmp_path / "state", TEXT[:70] + "!!"), "-dev", device)) == [71]


def test_the_answer_is_saved_only_on_request(tmp_path, scripted):
    path, longer = tmp_path / "state", TEXT + "......"
    path.touch()
    for flags, tokens in [([], 1 + len(TEXT)), (["--prompt-cache-all"], 5 + len(TEXT))]:
        skiff(*completion(scripted, path), *flags)
        saved = path.read_bytes()
        assert cached(skiff(*completion(scripted, path, longer), "--prompt-cache-ro")) == [tokens]
        assert path.read_bytes() == saved


def test_a_chat_saves_its_last_prompt(tmp_path, scripted):
    chat = ["run", "-m", scripted, "-cnv", "-sys", TEXT, "--prompt-cache", tmp_path / "state"]
    assert cached(skiff(*chat, stdin="one\ntwo\n"))[0] == 0
    assert cached(skiff(*chat, stdin="three\n"))[0] > len(TEXT)


def test_a_file_that_does_not_fit_is_refused_and_kept(tmp_path, model):
    path = tmp_path / "state"
    skiff(*completion(model, path))
    saved = path.read_bytes()
    other = write_model(tmp_path / "other.gguf", scripted_weights())
    assert f"{path}: it was saved from another model" in refusal(*completion(other, path))
    assert "another cache type" in refusal(*completion(model, path), "-ctk", "q8_0")
    path.write_bytes(saved[:-9])
    assert "cut short" in refusal(*completion(model, path))
    assert path.read_bytes() == saved[:-9]
    assert "not a state that Skiff saved" in refusal(*completion(model, other))
    assert "missing" in refusal(*completion(model, tmp_path / "missing" / "state"))
    assert "needs --prompt-cache" in refusal("run", "-m", model, "-p", "x", "--prompt-cache-ro")
