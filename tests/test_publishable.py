"""Secrets and local paths stay on this machine, and a model's own text goes out whole."""

import pytest
from support import contents, edit_json, read_json, tiny

import porting
from porting.publishable import publishable

HEX = "0123456789abcdef0123456789abcdef01234567"
PRIVATE = [
    {"wandb_api_key": HEX},
    {"apiKey": "short"},
    {"db_password": 1234},
    {"credentials": {"user": "me"}},
    {"tracker_token": HEX},
    {"note": "hf_" + "a" * 34},
    {"note": "ask with sk-" + "a" * 24},
    {"db": "https://me:sesame@example.org/x"},
    {"data": "https://example.org/a?X-Amz-Signature=abc"},
    {"data": "/data"},
    {"data": "C:\\Users\\me\\a.jsonl"},
    {"data": "~/a.jsonl"},
    {"command": "train.py --data=/home/me/a.jsonl --lr 1"},
    {"/home/me/a.jsonl": 0.5},
    {"output_dir": "my-secret-project"},
]
OWN = {
    "id2label": {"0": "/m/09x0r"},
    "label2id": {"/m/09x0r": 0, "password": 1},
    "additional_special_tokens": ["/think", "</s>"],
    "eos_token": "<|end_of_text_with_a_long_name_2|>",
    "chat_template": "Answer in /json/ form",
    "num_key_value_heads": 8,
    "pad_token_id": 3,
    "commit": HEX,
    "backbone": "microsoft/resnet-50",
    "paper": "https://example.org/abs/1234",
    "use_auth_token": True,
}


@pytest.mark.parametrize("entry", PRIVATE, ids=str)
def test_a_private_entry_goes_at_any_depth(entry):
    assert publishable(entry | {"a": [{"b": entry | {"c": 1}}]}) == {"a": [{"b": {"c": 1}}]}


def test_a_password_that_follows_its_flag_goes():
    assert publishable({"argv": ["--password", "sesame"]}) == {"argv": []}


def test_a_models_own_text_stays():
    assert publishable(OWN) == OWN


def test_no_file_of_the_output_holds_them(tmp_path, out):
    tiny().save_pretrained(tmp_path / "source")
    for name in ("config.json", "generation_config.json"):
        edit_json(tmp_path / "source" / name, run={"keys": [{"api_key": HEX}]}, mix={"/home/me/a.jsonl": 0.5})
    porting.port(tmp_path / "source", out)
    assert read_json(out / "config.json")["run"] == {"keys": [{}]}
    assert not [name for name, content in contents(out).items() if HEX.encode() in content or b"/home/me" in content]
