"""Tokenizers, through AutoTokenizer on the finished folder."""

import base64
import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from support import CASES, Case, downloaded, edit_json, read_json, tiny, write_mindformers

import porting
from porting.maps import chosen
from porting.rules import Tokens
from porting.storage import LocalFolder
from porting.tokenizer import assemble, find_tokenizer

SENTENCEPIECE = CASES / "meta-llama2-mp2/source/tokenizer.model"
TIKTOKEN = CASES / "meta-llama3-mp2/source/tokenizer.model"


def loaded(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def converted(source, tokens, out):
    out.mkdir()
    tokenizer = assemble(find_tokenizer([LocalFolder(source)]), tokens)
    for name, content in tokenizer.files.items():
        (out / name).write_bytes(content)
    return loaded(out)


@pytest.mark.parametrize(("name", "stops"), [("meta-llama2-mp2", 2), ("meta-llama3-mp2", [305, 312, 313])])
def test_metas_tokenizer_gives_metas_ids_and_stops_at_the_end_of_a_turn(out, name, stops):
    checkpoint = Case(CASES / name)
    checkpoint.port(out)
    probe = checkpoint.record["tokenizer_probe"]
    assert loaded(out)(probe["text"]).input_ids == probe["ids"]
    assert (
        read_json(out / "generation_config.json")["eos_token_id"]
        == read_json(out / "config.json")["eos_token_id"]
        == stops
    )


def chat_tokenizer(folder, **settings):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        ["port 12345 weights"] * 3, vocab_size=280, special_tokens=["<|endoftext|>", "<|im_end|>"]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<|endoftext|>", **settings
    ).save_pretrained(folder)
    return folder


def test_a_given_tokenizer_brings_its_template_and_its_stops(tmp_path, out):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    tiny(vocab_size=300).save_pretrained(tmp_path / "source")
    report = porting.port(tmp_path / "source", out, tokenizer=chat_tokenizer(tmp_path / "chat", chat_template=template))
    assert loaded(out).apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi<|im_end|>"
    assert read_json(out / "generation_config.json")["eos_token_id"] == [0, 1]
    assert report.config["eos_token_id"].origin == "given"
    edit_json(out / "generation_config.json", eos_token_id=0)
    with pytest.raises(porting.CheckFailed, match=r"does not stop at the tokens \[1\]"):
        porting.verify(out)


def test_a_class_that_would_change_the_ids_is_not_named(tmp_path, out):
    tiny(vocab_size=300).save_pretrained(source := chat_tokenizer(tmp_path / "source"))
    edit_json(source / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    porting.port(source, out)
    expected = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode("port 12345").ids
    assert loaded(out)("port 12345").input_ids == expected != loaded(source)("port 12345").input_ids


def test_ids_that_the_model_type_would_change_fail_the_check(tmp_path, out):
    tiny("Qwen2ForCausalLM", vocab_size=300).save_pretrained(source := chat_tokenizer(tmp_path / "source"))
    with pytest.raises(porting.CheckFailed, match="Qwen2Tokenizer encodes"):
        porting.port(source, out)


def test_a_tokenizer_larger_than_the_embedding_fails_the_check(out):
    with pytest.raises(porting.CheckFailed, match="340 tokens, and the embedding has 136 rows"):
        Case(CASES / "meta-tied").port(out, tokenizer=SENTENCEPIECE)


def test_vicunas_added_pad_token_keeps_its_id(out):
    Case(CASES / "delta-vicuna-v0-pad").port(out)
    assert (loaded(out).pad_token, loaded(out).pad_token_id) == ("[PAD]", 320)


def test_a_sentencepiece_model_that_is_not_legacy_adds_no_space_after_a_special_token(tmp_path):
    shutil.copy(SENTENCEPIECE, tmp_path)
    lengths = []
    for legacy in (True, False):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"legacy": legacy}))
        lengths.append(len(converted(tmp_path, Tokens(), tmp_path / str(legacy))("</s>\n").input_ids))
    assert lengths == [4, 3]


@pytest.mark.slow
@pytest.mark.parametrize("given", ["gpt2", "gpt-j", "vocab and merges"])
def test_codegeex_encodes_runs_of_spaces_as_its_own_code_does(tmp_path, out, given):
    gpt_j = loaded(downloaded("openai-community/gpt2"))
    gpt_j.add_tokens([f"<|extratoken_{number}|>" for number in range(1, 144)])
    source = downloaded("openai-community/gpt2") if given == "gpt2" else tmp_path
    if given == "gpt-j":
        gpt_j.save_pretrained(source)
    for name in ("vocab.json", "merges.txt") if given == "vocab and merges" else ():
        shutil.copy(downloaded("openai-community/gpt2") / name, source)
    ours = converted(source, chosen("codegeex").tokens, out)
    code = theirs = "def f():\n    if x:\n" + " " * 23 + "return  1 \n"
    for spaces in range(10, 1, -1):
        theirs = theirs.replace(" " * spaces, f"<|extratoken_{8 + spaces}|>")
    assert ours(code).input_ids == gpt_j(theirs).input_ids and 50274 in ours(code).input_ids
    assert ours.decode(ours(code).input_ids, skip_special_tokens=True) == code and len(ours) == 50400


def test_chatglm2_gets_its_prefix_without_cutting_words(tmp_path, out):
    shutil.copy(SENTENCEPIECE, tmp_path)
    settings = {
        "tokenizer_class": "ChatGLMTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_chatglm.ChatGLMTokenizer", None]},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = converted(tmp_path, chosen("chatglm").tokens({"vocab_size": 65024, "role_tokens": False}), out)
    text = "people are sopping"
    assert ours(text).input_ids == [341, 343, *sentencepiece.SentencePieceProcessor(str(SENTENCEPIECE)).encode(text)]


def test_glm_4_takes_its_special_tokens_from_its_config(tmp_path, out):
    shutil.copy(TIKTOKEN, tmp_path)
    added = {
        304 + n: {"content": text, "special": True}
        for n, text in enumerate(["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>"])
    }
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": added, "eos_token": "<|endoftext|>"})
    )
    ours = converted(tmp_path, chosen("chatglm").tokens({"vocab_size": 151552}), out)
    assert ours("a<|endoftext|>").input_ids == [306, 308, 97, 304]


def test_mistrals_tekken_file_is_converted(tmp_path, out):
    tiny(vocab_size=300).save_pretrained(source := tmp_path / "source")
    vocabulary = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    config = {"pattern": r"\s+|\S+", "default_vocab_size": 276, "default_num_special_tokens": 20, "version": "v3"}
    (source / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    assert porting.port(source, out).check("tokenizer").status == "passed"
    assert loaded(out)("a").input_ids == [1, 117]


@pytest.mark.parametrize(
    ("name", "code", "has_roles", "origin"),
    [
        ("THUDM/chatglm3-6b", None, True, None),
        ("THUDM/chatglm2-6b", None, False, None),
        ("THUDM/chatglm2-6b", 'roles = ["<|observation|>"]', True, None),
        ("tuned", 'special = ["[MASK]"]', False, None),
        ("tuned", None, True, "assumed"),
    ],
)
def test_chatglm3s_roles_exist_only_in_its_code(case, out, name, code, has_roles, origin):
    checkpoint = case("quiet-chatglm3-role-tokens")
    edit_json(checkpoint.source / "tokenizer_config.json", name_or_path=name)
    edit_json(checkpoint.source / "config.json", _name_or_path=name)
    if code:
        (checkpoint.source / "tokenization_chatglm.py").write_text(code)
    report, probe = checkpoint.port(out), checkpoint.record["tokenizer_probe"]
    assert (loaded(out)(probe["text"]).input_ids == probe["ids"]) == has_roles
    assert read_json(out / "generation_config.json")["eos_token_id"] == ([2, 66, 68] if has_roles else 2)
    assert getattr(report.config.get("role_tokens"), "origin", None) == origin


@pytest.mark.parametrize(
    ("name", "tokenizer", "last_token"),
    [
        ("Qwen2ForCausalLM", {}, "<|im_end|>"),
        ("Qwen2ForCausalLM", {"auto_register": "qwen2_5_tokenizer.Qwen2Tokenizer"}, "<|file_sep|>"),
        ("Qwen3ForCausalLM", None, "</think>"),
    ],
)
def test_qwens_bare_vocabulary_gets_its_pattern_and_its_tokens(tmp_path, out, name, tokenizer, last_token):
    source, model = tmp_path / "source", tiny(name, vocab_size=288)
    if tokenizer is None:
        model.save_pretrained(source)
    else:
        write_mindformers(source, model.state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, "pairs")
        block = {"type": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "unk_token": "None", "chat_template": "T"}
        with (source / "run.yaml").open("a") as run:
            run.write(f"processor: {json.dumps({'tokenizer': block | tokenizer})}\n")
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), ".Ċ", "12"]
    (source / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    (source / "merges.txt").write_text("#version: 0.2\n. Ċ\n1 2\n")
    porting.port(source, out)
    ours = loaded(out)
    # GPT-2's pattern would part the stop from the newline, and join the digits.
    assert ours.tokenize("a.\n12<|im_start|>") == ["a", ".Ċ", "1", "2", "<|im_start|>"]
    assert ours.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]) == [258, 260]
    assert ours.convert_ids_to_tokens(len(ours) - 1) == last_token
    assert (ours.eos_token, ours.chat_template) == (
        ("<|endoftext|>", None) if tokenizer is None else ("<|im_end|>", "T")
    )


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("with_tokenizer_json", [False, True])
def test_a_llama_tokenizers_legacy_setting_is_kept(case, tmp_path, out, legacy, with_tokenizer_json):
    source = case("delta-vicuna-v0-pad").source
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    if with_tokenizer_json:
        porting.port(source, tmp_path / "first")
        shutil.copy(tmp_path / "first/tokenizer.json", source)
    assert porting.port(source, out).check("tokenizer").status == "passed"
    tokens = transformers.AutoTokenizer.from_pretrained(out).tokenize("the</s>the")
    assert tokens[0].startswith("▁") and tokens[tokens.index("</s>") + 1].startswith("▁") == legacy
