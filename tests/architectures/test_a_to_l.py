import pytest

from tests.architectures.sweep import cases, check


@pytest.mark.parametrize("model_type", cases("a", "l"))
def test_each_command_gives_the_result_of_transformers_or_the_documented_refusal(tmp_path, model_type):
    check(model_type, tmp_path)
