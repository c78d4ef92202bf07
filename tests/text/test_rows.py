"""Chats, and rows of token ids that are padded or packed."""

import json
import zlib

import pandas
import pytest
import torch

import dictlearn
from dictlearn import Features, LanguageModel, UserError
from dictlearn.model.tokens import TokenizerAdapter
from dictlearn.text.corpus import compute_digest, open_corpus
from dictlearn.text.documents import Chat, count_characters, parse_chat
from support import create_random_dictionary, load_run_weights, read_prose, tiny_tokenizer, write_rows

# As in SmolLM2-Instruct, the turn markers are BOS and EOS.
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
MESSAGES = [
    {"role": "user", "content": "the assistant"},
    {"role": "assistant", "content": " assistant "},
    {"role": "user", "content": "and"},
    {"role": "assistant", "content": "the end"},
]
HEADER = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
# The generation blocks are transformers' own record of the assistant's tokens. dictlearn does not read them.
REASONING_TEMPLATES = {
    "think tags, dropped from earlier turns": (
        "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{% set parts = m.content.split('</think>') %}"
        "{% set inline = parts[0].split('<think>')[-1] if parts[1:] else '' %}"
        "{% if loop.last %}<think>{{ (m.reasoning_content or inline) | trim }}</think>{% endif %}{{ parts[-1] | trim }}"
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endgeneration %}"
        "{% else %}{{ m.content }}</s>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n<think>{% endif %}"
    ),
    "channels that repeat the header": (
        "{% for m in messages %}<s>{{ m.role }}{% if m.role == 'assistant' %}{% generation %}"
        "{% if m.reasoning_content %}:analysis:{{ m.reasoning_content }}</s><s>assistant{% endif %}"
        "{% if m.tool_calls %}:call:{{ m.tool_calls | tojson }}{% else %}:final:{{ m.content }}{% endif %}"
        "</s>{% endgeneration %}{% else %}:{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant{% endif %}"
    ),
    "no header, and content after the tool's result": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[Q]{{ m.content }}[/Q]\n{% elif m.role == 'assistant' %}"
        "{% if m.tool_calls %}{% generation %}{{ m.tool_calls | tojson }}</s>{% endgeneration %}"
        "{% if not loop.last %}[R]{{ loop.nextitem.content }}[/R]\n{% endif %}{% endif %}"
        "{% if m.content or not m.tool_calls %}{% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}"
        "{% endif %}{% endfor %}"
    ),
}
TOOL_CALLS = [{"function": {"name": "look_up", "arguments": {"word": "naïve"}}}]
REPLIES = [
    [{"content": "the \ue000 value 日本"}],
    [{"content": "four", "reasoning_content": "two and two"}],
    [{"content": None, "reasoning_content": "two and two"}],
    [{"content": "<think>\ntwo and two\n</think>\n\nfour"}],
    [{"content": "calling", "tool_calls": TOOL_CALLS}, {"role": "tool", "content": "found"}, {"content": "done"}],
    [{"tool_calls": TOOL_CALLS, "reasoning_content": "try look_up"}, {"role": "tool", "content": "none"}] * 2,
]


@pytest.fixture(scope="module")
def chat_model(tiny):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE + HEADER
    return LanguageModel(tiny.module, tokenizer)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "sharegpt.json"])
def test_open_corpus_reads_messages_in_every_format(tmp_path, name):
    table, path = pandas.DataFrame({"messages": [MESSAGES]}), tmp_path / name
    turns = [
        {"from": "human" if message["role"] == "user" else "gpt", "value": message["content"]} for message in MESSAGES
    ]
    {
        "a.jsonl": lambda: write_rows(path, [MESSAGES], "messages"),
        "a.parquet": lambda: table.to_parquet(path),
        "a.csv": lambda: table.to_csv(path),
        "sharegpt.json": lambda: path.write_text(json.dumps([{"conversations": turns}])),
    }[name]()
    assert list(open_corpus(str(path))) == [Chat(MESSAGES)]


def test_invalid_message_error_names_line(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [MESSAGES, [{"speaker": "me"}]], "messages")
    with pytest.raises(UserError, match=r"a\.jsonl: line 2: a message needs a role"):
        list(open_corpus(str(path)))


def test_chat_template_is_applied_once_and_markers_have_features(chat_model, tiny):
    expected_ids = chat_model.tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    text = chat_model.tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    features = Features(create_random_dictionary("sae", width=32, model=chat_model), chat_model)
    for document in MESSAGES, text:
        tokens = features.read([document])[0]
        assert [token.id for token in tokens] == expected_ids
        assert [token.position for token in tokens if token.masked] == [0]
        assert all(token.features for token in tokens[1:] if token.text in ("<s>", "</s>"))
    with pytest.raises(UserError, match="no chat template"):
        tiny.tokens.encode_chat(Chat(MESSAGES))


def test_base_model_uses_second_model_chat_template(chat_model, tiny):
    paired_model = LanguageModel(tiny.module, tiny.tokenizer, second=chat_model)
    assert paired_model.tokens.encode_chat(Chat(MESSAGES)) == chat_model.tokens.encode_chat(Chat(MESSAGES))


@pytest.mark.parametrize("context", [8, 64])
def test_assistant_only_masks_other_tokens(chat_model, context):
    (windows,) = chat_model.tokens.tokenize_passages([Chat(MESSAGES)], context, assistant_only=True)
    keep = chat_model.run_with_cache([window.ids for window in windows]).token_mask
    kept = "".join(piece for window, row in zip(windows, keep) for piece, is_kept in zip(window.pieces, row) if is_kept)
    assert kept == "assistant</s>the end</s>"


@pytest.mark.parametrize("template", REASONING_TEMPLATES.values(), ids=REASONING_TEMPLATES)
def test_assistant_mask_includes_reasoning_and_tool_calls(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokens = TokenizerAdapter(tokenizer, len(tokenizer), "test")
    for reply in REPLIES:
        question = {"role": "user", "content": "is the assistant: four"}
        chat = parse_chat([question, *({"role": "assistant"} | message for message in reply)] * 2)
        expected = tokenizer.apply_chat_template(chat.messages, return_assistant_tokens_mask=True)
        ids = tokens.encode_chat(chat, assistant_only=True).ids
        assert (ids, ids.mask) == (expected["input_ids"], expected["assistant_masks"]), reply


def test_assistant_mask_refuses_template_that_rewrites_content():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("trim", "upper")
    with pytest.raises(UserError, match=r"set data\.chat_tokens to all"):
        TokenizerAdapter(tokenizer, len(tokenizer), "test").encode_chat(Chat(MESSAGES), assistant_only=True)


def test_chat_digest_is_stable_and_length_includes_reasoning():
    chat = parse_chat([{"from": "human", "value": "a"}, {"role": "assistant", "content": "b", "thinking": "cde"}])
    text = "Chat(messages=[{'content': 'a', 'role': 'user'}, {'content': 'b', 'role': 'assistant', 'thinking': 'cde'}])"
    assert compute_digest(chat) == zlib.crc32(text.encode())
    assert count_characters(chat) == 5


def test_prompts_get_generation_header_and_training_text_does_not(chat_model):
    features, chat = Features(create_random_dictionary("sae", width=32, model=chat_model), chat_model), MESSAGES[:3]
    prompt_ids, training_ids = (
        chat_model.tokenizer.apply_chat_template(chat, add_generation_prompt=add)["input_ids"] for add in (True, False)
    )
    assert len(prompt_ids) > len(training_ids)
    with torch.no_grad():
        expected_logits = chat_model.module(torch.tensor([prompt_ids])).logits[0]
    torch.testing.assert_close(features.logits(chat), expected_logits, atol=1e-4, rtol=1e-4)
    assert features.next_tokens(chat, 1)[0].id == expected_logits[-1].argmax()
    assert features.generate(chat, 3) == features.generate(prompt_ids, 3)
    assert [token.id for token in features(chat)] == [token.id for token in features.read([chat])[0]] == prompt_ids
    assert len(features.gradients(chat, 5).values) == len(prompt_ids)
    assert features.attribute(chat, nodes=2).prompt.ids == prompt_ids
    assert chat_model.tokens.tokenize_passages([Chat(chat)], 64)[0][0].ids == training_ids


def test_training_uses_only_assistant_tokens(chat_model, settings, tmp_path):
    chats = [
        [{"role": "user", "content": text[:150]}, {"role": "assistant", "content": "the value"}]
        for text in read_prose()
    ]
    data = {
        "data.source": str(write_rows(tmp_path / "a.jsonl", chats, "messages")),
        "data.wrap_share": 0,
        "data.context": 256,
    }
    summary = dictlearn.train(
        settings | data | {"data.chat_tokens": "assistant", "train.tokens": 1024}, tmp_path / "run", model=chat_model
    )
    records = Features(tmp_path / "run", chat_model).records
    assert set("".join(token for column in range(150) for token in records.get_top_tokens(column))) <= set(
        "the value</s>"
    )
    assert summary["wcc-50"]["tokens"] == records.about.tokens < 200


def test_training_is_identical_for_padded_and_packed_rows(tiny, settings, tmp_path):
    documents = [tiny.tokens.encode_ids(text)[1:] for text in read_prose()[:120]]
    pairs = list(zip(documents[::2], documents[1::2]))
    layouts = {
        "plain": [{"input_ids": ids} for ids in documents],
        "left": [{"input_ids": [1] * 70 + [0] + ids} for ids in documents],
        "masked": [{"input_ids": [*ids, 7, 7], "attention_mask": [1] * len(ids) + [0, 0]} for ids in documents],
        "packed": [{"input_ids": [0, *a, 1, 0, *b, 1, 1]} for a, b in pairs],
        "positions": [{"input_ids": a + b, "position_ids": [*range(len(a)), *range(len(b))]} for a, b in pairs],
        "lengths": [{"input_ids": a + b, "seq_lengths": [len(a), len(b)]} for a, b in pairs],
        "segments": [{"input_ids": a + b, "attention_mask": [1] * len(a) + [2] * len(b)} for a, b in pairs],
    }
    for name, rows in layouts.items():
        (path := tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        overrides = {"data.source": str(path), "data.wrap_share": 0, "train.tokens": 512}
        dictlearn.train(settings | overrides, tmp_path / name, model=tiny)
        torch.testing.assert_close(
            load_run_weights(tmp_path / name), load_run_weights(tmp_path / "plain"), rtol=0, atol=0
        )
