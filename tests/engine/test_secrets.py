import json

import pytest

from gpudoctor.readers.procfs import parse_environ, parse_stat
from gpudoctor.readers.pyspy_json import read_pyspy_json
from gpudoctor.readers.secrets import mask_command


@pytest.mark.parametrize(
    "words",
    [
        ["--hf-token", "hunter2"],
        ["--api_key=hunter2"],
        ["WANDB_API_KEY=hunter2"],
        ["-c", "train --password hunter2 --lr 3"],
        ["https://alice:hunter2@example.org/data"],
        ["https://example.org/data?X-Amz-Signature=hunter2"],
        ["-H", "Authorization: Bearer hunter2"],
        ['{"secret": "hunter2"}'],
        ["hf_hunter2AAAAAAAAAAAAAAAAAAAAAAAA"],
    ],
)
def test_secrets_in_a_command_line_are_masked(words):
    assert "hunter2" not in " ".join(mask_command(["python", *words]))


def test_ordinary_options_are_left_alone():
    words = ["python", "train.py", "--tokenizer", "gpt2", "--max-tokens=512", "--use-auth-token", "--lr", "3"]
    assert mask_command(words) == words


def test_the_environment_is_kept_by_allow_list():
    assert parse_environ(b"RANK=3\0HF_TOKEN=hunter2\0RANK_SECRET=hunter2\0") == {"RANK": "3"}
    assert parse_environ(bytes(64)) is None


def test_locals_are_kept_by_allow_list():
    values = {"token": '"hunter2"', "step": "7", "rank": '"hunter2"', "build_directory": '"hunter2"'}
    frame = {
        "name": "main",
        "filename": "/job/train.py",
        "locals": [{"name": k, "repr": v} for k, v in values.items()],
    }
    facts = read_pyspy_json(json.dumps([{"pid": 1, "frames": [frame]}]).encode()).threads[0].facts
    assert facts["step"] == "7"
    assert "hunter2" not in str(facts)


def test_a_name_cannot_forge_the_fields_after_it():
    process = parse_stat(b"106 (a) Z 1 1 (\xff) S 20" + b" 0" * 40)
    assert (process.name, process.state, process.parent) == ("a) Z 1 1 (\\xff", "S", 20)
