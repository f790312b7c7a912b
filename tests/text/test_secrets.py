import json
import random
import shlex
import string

import pytest

from gpudoctor.readers.proc.procfs import parse_environ, parse_stat
from gpudoctor.readers.stacks.pyspy_json import read_pyspy_json
from gpudoctor.readers.text.secrets import mask_command, mask_text

COMMANDS = r"""
--hf-token hunter2
--api_key=hunter2
--secretAccessKey hunter2
--db-pwd hunter2
--pass hunter2
-password hunter2
--secret-string hunter2
'--password=a&hunter2'
'--password=a b,hunter2;c=hunter2'
--password 'a hunter2'
WANDB_API_KEY=hunter2
PGPASSWORD=hunter2
SECRET_KEY_BASE=hunter2
AZURE_PAT=hunter2
+logger.comet.apiKey=hunter2
--conf spark.hadoop.fs.s3a.secret.key=hunter2
-c 'train --password hunter2 --lr 3'
-c 'HF_TOKEN=hunter2 train'
'AccountName=a;AccountKey=hunter2+/==;EndpointSuffix=b'
'Server=db;Uid=me;Pwd=hunter2;'
https://alice:hunter2@example.org/data
https://hunter2@example.org/x.git
git+https://hunter2:x-oauth-basic@example.org/x.git
redis://:hunter2@db:6379
postgres://me:a/b@hunter2@db/x
https://example.org/data?X-Amz-Signature=hunter2
'https://example.org/data?a=1&key=hunter2'
https://hooks.slack.com/services/T0/B0/hunter2
-H 'Authorization: Bearer hunter2'
-H 'Authorization: Basic hunter2'
-H 'Proxy-Authorization: Token hunter2'
-H 'X-Api-Key: hunter2'
-H 'Cookie: a=b; session=hunter2'
curl -u alice:hunter2
wandb login --relogin hunter2
docker login -u me -p hunter2
sshpass -p hunter2 ssh n1
redis-cli -h db -a hunter2
aws configure set aws_secret_access_key hunter2
'{"secret": "a hunter2"}'
hf_hunter2AAAAAAAAAAAAAAAAAAAAAAAA
glpat-hunter2AAAAAAAAAAAAA
eyJhbGciOiJIUzI1NiJ9.hunter2AAAA.AAAA
""".strip().splitlines()


@pytest.mark.parametrize("command", COMMANDS)
def test_secrets_in_a_command_are_masked_as_words_and_when_printed(command):
    words = ["env", *shlex.split(command), "--lr", "3"]
    assert "hunter2" not in " ".join(mask_command(words))
    assert mask_command(words)[-2:] == ["--lr", "3"]
    for printed in (shlex.join(words), f"Command '{words}' returned 1", json.dumps(words)):
        assert "hunter2" not in mask_text(printed)


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("connect(password=b'a b', port=5)", "connect(password=b'***', port=5)"),
        ("Namespace(token='x', lr=3)", "Namespace(token='***', lr=3)"),
        ("{'Authorization': 'Basic x', 'a': 1}", "{'Authorization': '***', 'a': 1}"),
        ("[('password', 'x'), ('a', 1)]", "[('password', '***'), ('a', 1)]"),
        (r'{"log": "{\"apiKey\": \"x\"}"}', r'{"log": "{\"apiKey\": \"***\"}"}'),
        ("os.environ['HF_TOKEN'] = 'x'", "os.environ['HF_TOKEN'] = '***'"),
        ("  wandb_api_key ........ x", "  wandb_api_key ........ ***"),
        ("password:    x", "password:    ***"),
        ("GET /a?access_token=x&page=2", "GET /a?access_token=***&page=2"),
        ("key -----BEGIN RSA PRIVATE KEY-----\\nMIIx", "key -----BEGIN RSA PRIVATE KEY-----***"),
    ],
)
def test_only_the_secret_in_a_line_is_masked(line, masked):
    assert mask_text(line) == masked


@pytest.mark.parametrize(
    "command",
    [
        "train.py --tokenizer gpt2 --max-tokens=512 --use-auth-token --lr 3",
        "max_tokens=5 eos_token=END pad_token_id=0 use_auth_token=True --text-key body --sort_key=len",
        "--token-file /run/token --author me --bypass cache --keys a --monkey b forward_pass=3 PWD=/work",
        "ssh://git@example.org/x.git git@example.org:x.git http://n1:8080/a@b abfss://data@acct/x",
        "docker run --user 1000:1000 -p 80:80 python -u train.py mkdir -p out",
        "KeyError: token; Missing key: lr; first token: 0.3s; pass: 2",
    ],
)
def test_ordinary_words_are_left_alone(command):
    assert mask_command(command.split()) == command.split()
    assert mask_text(command) == command


HEX = "3f9a1c07be54d2680a7c91e3f5b8d04a6c2e7f19"
JUMBLE = "q7ZpR2mXv9Lk4TfB8nWc3JyH"


@pytest.mark.parametrize(
    ("alphabet", "length"),
    [
        ("0123456789abcdef", 32),
        ("0123456789abcdef", 40),
        (string.ascii_lowercase + string.digits, 32),
        (string.ascii_letters + string.digits, 25),
        (string.ascii_letters + string.digits + "+/", 40),
        (string.ascii_letters + string.digits + "-_", 43),
    ],
)
def test_nearly_all_random_keys_are_masked_without_a_name(alphabet, length):
    chance = random.Random(0)
    keys = ["".join(chance.choices(alphabet, k=length)) for _ in range(300)]
    assert sum(mask_command(["train.py", key]) == ["train.py", "***"] for key in keys) >= 0.95 * len(keys)


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        (f"--tracker={JUMBLE}", "--tracker=***"),
        (f"logging in with {HEX}", "logging in with ***"),
        (f"acme_live_{JUMBLE}", "***"),
        (f"https://example.org/hook/{JUMBLE}/send?to={JUMBLE}", "https://example.org/hook/***/send?to=***"),
    ],
)
def test_a_random_word_is_masked_wherever_it_stands(line, masked):
    assert mask_text(line) == " ".join(mask_command(line.split())) == masked


@pytest.mark.parametrize(
    "line",
    [
        f"/scratch/{JUMBLE}/last.pt runs/{HEX}/ckpt {HEX}.lock s3://bucket/{JUMBLE}",
        f"https://example.org/model/resolve/{HEX}/config git+https://example.org/x.git@{HEX}",
        "GPU-5f3c2a1e-9b7d-4c6a-8e2f-0a1b3c5d7e9f MIG-5f3c2a1e-9b7d-4c6a-8e2f-0a1b3c5d7e9f 0x00007f3a9c1e5b20d4f6a8c0",
        f"commit {HEX} --revision {HEX} sha256:{HEX} git_hash={HEX}",
        f"--rdzv-id {HEX} --run_id={JUMBLE} runId={JUMBLE} ActorID: {HEX} --output-dir {JUMBLE}",
        f"--master_addr {HEX} --rdzv-endpoint={HEX}:29500",
        "undefined symbol: _ZN3c104cuda9SetDeviceEi _ZN2at4_ops5zeros4callEN3c108ArrayRefINS2_6SymIntEEE",
        "Qwen2VLForConditionalGeneration Wav2Vec2ConformerForCTC TheBloke/Llama-2-7B-Chat-GPTQ-Q4_K_M",
        "trainer-7d9f8b6c5d-x2x9z sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64",
        "12345678901234567890123456",
    ],
)
def test_what_a_diagnosis_needs_is_not_taken_for_a_key(line):
    assert mask_text(line) == " ".join(mask_command(line.split())) == line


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
