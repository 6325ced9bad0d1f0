from harness import refusal, skiff


def test_runs_the_case_that_it_lists(device):
    flags = ["check", "-dev", device, "--size", "small"]
    name = skiff(*flags, "--list").stdout.splitlines()[0]
    assert name in skiff(*flags, "--filter", name).stdout


def test_a_model_is_not_a_file_of_cases(model):
    assert str(model) in refusal("check", model)
