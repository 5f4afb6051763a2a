import copy
import json

import pytest

from lossbook.tasks.tokenization.chat.messages import is_scored, without_nulls
from lossbook.tasks.tokenization.chat.rows import split_row
from lossbook.tasks.tokenization.chat.shapes import plain_shape

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
TOOL = {"type": "function", "function": {"name": "add"}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def plainly(row, field=None):
    split = split_row(without_nulls(row), field)
    return plain_shape(split.example), split.others


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"Conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"messages": json.dumps(CHAT)},
        {"messages": [turn | {"tool_calls": None, "name": None} for turn in CHAT]},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": CHAT[:1], "completion": "Yo"},
    ],
)
def test_every_spelling_of_a_conversation_gives_one_example(row):
    assert plainly(row | {"id": 7}) == ({"messages": CHAT}, {"id": 7})


def test_a_field_names_the_conversation_column():
    assert plainly({"Chosen": CHAT, "messages": 3}, "chosen") == ({"messages": CHAT}, {"messages": 3})


def test_a_system_column_becomes_the_first_turn():
    assert plainly({"system": "Be", "messages": CHAT})[0]["messages"] == [{"role": "system", "content": "Be"}, *CHAT]


def test_assistant_turns_in_a_prompt_are_marked_as_not_scored():
    assert plainly({"prompt": [*CHAT, CHAT[0]], "completion": CHAT[1:]})[0]["scored_from"] == 3


@pytest.mark.parametrize(
    ("tools", "turn"),
    [
        ([TOOL], {"role": "assistant", "content": None, "tool_calls": [CALL]}),
        (json.dumps([TOOL]), {"role": "assistant", "tool_calls": json.dumps([CALL])}),
        ([TOOL | {"extra": None}], {"role": "assistant", "tool_calls": [{"name": "add", "arguments": '{"a": 1}'}]}),
        ([json.dumps(TOOL)], {"from": "function_call", "value": json.dumps(CALL["function"])}),
    ],
)
def test_tools_and_calls_take_the_form_that_templates_expect(tools, turn):
    row = {"messages": [turn], "tools": tools}
    untouched = copy.deepcopy(row)
    expected = {"messages": [{"role": "assistant", "content": "", "tool_calls": [CALL]}], "tools": [TOOL]}
    assert plainly(row) == (expected, {})
    assert row == untouched


@pytest.mark.parametrize(
    ("row", "more"),
    [
        ({"INPUT": "a", "Output": ""}, {}),
        ({"prompt": "a", "completion": "", "reward": ""}, {}),
        ({"input": "a", "output": "", "reward": " -0.5"}, {"reward": -0.5}),
        ({"input": "a", "output": "", "Reward": 0}, {"reward": 0.0}),
    ],
)
def test_pairs_keep_their_reward(row, more):
    assert plainly(row) == ({"prompt": "a", "response": ""} | more, {})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "the row has text"),
        ({"input": "a", "output": None}, r"output \(null\)"),
        ({"input": "a", "output": 3}, "output must be text"),
        ({"input": "a", "output": "b", "reward": "nan"}, "finite number"),
        ({"messages": []}, "no messages"),
        ({"messages": "hello"}, "list of objects"),
        ({"messages": [CHAT[0], {"content": "a"}]}, "message 2 of messages has no role"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "text": "a"}]}]}, "must be text"),
        ({"messages": [{"role": "tool", "content": [{"type": "image_url"}]}]}, "must be text"),
        ({"messages": [{"role": "assistant", "content": 0}]}, "must be text"),
        ({"messages": CHAT, "images": ["cat.png"]}, "has images, and only text"),
        ({"messages": [CHAT[0] | {"audio": {"id": "a"}}]}, "has audio, and only text"),
        ({"prompt": "a", "completion": "b", "completion_mask": [0, 1]}, "masks token ids"),
        ({"messages": CHAT, "labels": [-100, 5]}, "masks token ids"),
        ({"messages": [CHAT[1] | {"weight": 0.5}]}, "give 0 or 1"),
        ({"messages": [CHAT[1] | {"loss_mask": [0, 1]}]}, "give 0 or 1"),
        ({"messages": [CHAT[1] | {"loss_scale": 0}]}, "may be a mask"),
        ({"messages": [CHAT[1] | {"Ignore": "true"}]}, "may be a mask"),
        ({"messages": [CHAT[1] | {"content": [{"text": "a", "learn": False}]}]}, "may be a mask"),
        ({"messages": [CHAT[0] | {"train": True}]}, "only replies are scored"),
        ({"messages": [CHAT[1] | {"train_detail": [{"begin_offset": 0}]}]}, "wholly or not at all"),
        ({"messages": [CHAT[1] | {"content": [{"type": "text", "text": "a", "train": False}]}]}, "is masked"),
        ({"messages": [CHAT[1] | {"tool_responses": [{"response": 1}]}]}, "the role tool"),
        ({"messages": [CHAT[1] | {"tool_calls": [{"type": "custom", "custom": {}}]}]}, "has no name"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "as in --field chosen"),
        ({"conversations": CHAT[:1], "chosen": CHAT[1], "rejected": CHAT[1]}, "as in --field chosen"),
        ({"prompt": "a", "completion": "b", "output": "c"}, "both completion and output"),
        ({"prompt": "a", "input": "b", "output": "c"}, "both input and prompt"),
        ({"prompt": "a", "instruction": "b", "response": "c"}, "both prompt and instruction"),
        ({"prompt": "a", "completion": "b", "label": 0}, "write false for KTO"),
        ({"prompt": "a", "completions": ["b"], "labels": [True]}, "masks token ids"),
        ({"segments": [{"label": True, "text": "a"}]}, "the row has segments"),
        ({"input": "a", "output": "b", "reward": 1, "system": "c"}, "no place for system"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, "pairs"),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}, *CHAT]}, "two different system prompts"),
        ({"messages": CHAT, "tools": [TOOL], "functions": [{"name": "sub"}]}, "two different lists"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "no variable of a template"),
    ],
)
def test_a_bad_row_names_its_cause(row, cause):
    with pytest.raises(ValueError, match=cause):
        split_row(row)


@pytest.mark.parametrize(
    ("row", "field", "prompt", "response", "mask"),
    [
        ({"Messages": CHAT, "id": 1}, None, ["Messages"], ["Messages"], []),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 1}]}, None, ["messages"], ["messages"], ["messages.weight"]),
        ({"instruction": "a", "input": "b", "output": "c"}, None, ["instruction", "input"], ["output"], []),
        ({"prompt": "a", "chosen": "b", "system": "c"}, "chosen", ["prompt", "system"], ["chosen"], []),
        ({"input": "a", "output": "b", "reward": 1}, None, ["input"], ["output"], ["reward"]),
        ({"prompt": "a", "completion": "b", "label": True}, None, ["prompt"], ["completion"], ["label"]),
    ],
)
def test_a_row_says_which_columns_made_the_prompt_the_response_and_the_mask(row, field, prompt, response, mask):
    assert split_row(row, field).columns == {"prompt": prompt, "response": response, "mask": mask}


@pytest.mark.parametrize(("key", "no", "yes"), [("loss_mask", 0, 1), ("trainable", False, True), ("weight", 0, 1)])
def test_a_turn_is_scored_as_its_mask_says(key, no, yes):
    split = split_row({"messages": [CHAT[0] | {key: no}, CHAT[1] | {key: no}, CHAT[0], CHAT[1] | {key: yes}]})
    assert list(map(is_scored, split.example["messages"])) == [False, False, False, True]
    assert (split.columns["mask"], split.notes) == ([f"messages.{key}"], [])


def test_a_switch_on_a_reply_that_is_no_mask_is_named():
    split = split_row({"messages": [CHAT[0], CHAT[1] | {"toxic": False, "label": "polite", "rating": 4}]})
    assert is_scored(split.example["messages"][1]) and "replies with toxic, which is not" in split.notes[0]
