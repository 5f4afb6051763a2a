"""All of a row reaches the model, or is refused or noted; and what is scored is what the model would generate."""

import copy
import json
import os
import random
import re
from pathlib import Path

import pytest
from chat_templates import STYLES, TIDE, assistant, call, chat, chat_encoder, each, result, shown, user

from lossbook.store.errors import InputError
from lossbook.tasks.calibration.ngrams import shared_ngrams, without_runs
from lossbook.tasks.tokenization.chat.boilerplate import boilerplate
from lossbook.tasks.tokenization.chat.masks import Report, encode_examples, render_conversations
from lossbook.tasks.tokenization.chat.rendering import render
from lossbook.tasks.tokenization.chat.rows import split_row
from lossbook.tasks.tokenization.chat.spans import SpanFinder
from lossbook.tasks.tokenization.chat.template import ChatTemplate, TemplateError

from tokenizer_zoo import encoder_of

PROMPT = "{{ '<open>assistant:' if add_generation_prompt }}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
PLAIN = each("<open>{{ m.role }}:{{ m.content }}" + CALLS + "<end>", "{{ tools | tojson if tools }}", PROMPT)
FOUR_ROLES = PLAIN.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant', 'tool']")
NO_CALLS = each("<open>{{ m.role }}:{{ m.content }}<end>", after=PROMPT)
ONLY_PARTS = each("<open>{{ m.role }}:{% for part in m.content %}{{ part['text'] }}{% endfor %}<end>")
TEXT_ARGUMENTS = PLAIN.replace("c.function.arguments | tojson", "' ' + c.function.arguments")
HI = [user("Hi"), assistant("Yo")]
SHOWN = "<open>user:Hi<end><open>assistant:⟦Yo<end>⟧"
USE = [user("Tide?"), assistant(None, tool_calls=[call({"port": "Oban"})]), result("4 m"), assistant("High.")]


def text_of(template, row, field=None):
    return shown(chat_encoder(template), row, field)[0]


def test_an_instruction_is_one_user_turn_or_else_a_prompt():
    row = {"instruction": "Translate.", "input": "Morning", "output": "Matin"}
    assert text_of(PLAIN, row) == "<open>user:Translate.\nMorning<end><open>assistant:⟦Matin<end>⟧"
    assert text_of(PLAIN, row | {"input": ""}) == "<open>user:Translate.<end><open>assistant:⟦Matin<end>⟧"
    assert text_of(None, row) == "<s>Translate.\nMorning\n\n⟦Matin⟧"
    assert text_of(None, {"instruction": "Say.", "context": "It", "response": "So"}) == "<s>Say.\nIt\n\n⟦So⟧"


def test_a_system_prompt_and_history_come_first_and_need_a_template():
    row = {"instruction": "Hi", "output": "Yo", "system": "Be", "history": [["A", "B"]]}
    expected = "<open>system:Be<end><open>user:A<end><open>assistant:⟦B<end>⟧" + SHOWN
    assert text_of(PLAIN, row) == text_of(PLAIN, row | {"history": '[["A", "B"]]'}) == expected
    with pytest.raises(InputError, match="no chat template"):
        text_of(None, row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HI[:1], "chosen": HI[1:]},
        {"prompt": HI[:1], "chosen": HI},
        {"prompt": HI[:1], "chosen": "Yo"},
        {"prompt": "Hi", "chosen": HI[1:]},
        {"prompt": "Hi", "chosen": HI},
        {"chosen": json.dumps(HI)},
        {"prompt": json.dumps(HI[:1]), "chosen": json.dumps(HI[1:])},
        {"instruction": "Hi", "input": "", "chosen": "Yo"},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": {"from": "gpt", "value": "Yo"}},
        {"input": {"messages": HI[:1], "tools": []}, "chosen": HI[1:]},
    ],
)
def test_one_side_of_a_preference_follows_its_prompt_once(row):
    text, notes = shown(chat_encoder(PLAIN), row | {"rejected": "No"}, "chosen")
    assert text == SHOWN
    assert notes == ["rejected, which the model does not see"]


def test_a_conversation_may_have_its_response_in_a_column():
    assert text_of(PLAIN, {"messages": HI[:1], "completion": "Yo"}) == SHOWN
    assert text_of(PLAIN, {"prompt": json.dumps(HI[:1]), "completion": json.dumps(HI[1:])}) == SHOWN


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"training": "false"}, {"masked": True}])
def test_a_turn_that_is_not_trained_on_is_context(flag):
    row = {"messages": [user("2+2?"), assistant("5", **flag), user("Hi"), assistant("Yo", weight=1)]}
    assert shown(chat_encoder(PLAIN), row) == ("<open>user:2+2?<end><open>assistant:5<end>" + SHOWN, [])


def test_an_undesirable_response_is_not_scored():
    text, notes = shown(chat_encoder(None), {"prompt": "a", "completion": "b", "label": False})
    assert not text and "undesirable" in notes[0]
    assert shown(chat_encoder(None), {"prompt": "a", "completion": "b", "label": True}) == ("<s>a⟦b⟧", [])


def test_a_rows_variables_reach_the_template_or_are_noted():
    template = "{{ 'think' if enable_thinking | default(true) else 'direct' }}{{ documents[0].text if documents }}"
    row = {"messages": HI, "chat_template_kwargs": {"enable_thinking": False}, "documents": [{"text": "!"}]}
    assert shown(chat_encoder(template + PLAIN), row) == ("direct!" + SHOWN, [])
    assert "does not read the variable enable_thinking" in shown(chat_encoder(PLAIN), row)[1]


@pytest.mark.parametrize("template", [PLAIN, ONLY_PARTS, PLAIN.replace("m.content", "'' + m.content")])
@pytest.mark.parametrize(
    "messages", [HI, [one | {"content": [{"type": "text", "text": one["content"]}]} for one in HI]]
)
def test_content_takes_the_shape_that_the_template_reads(template, messages):
    assert shown(chat_encoder(template), {"messages": messages}) == (SHOWN, [])


def test_parts_stay_apart_where_the_template_takes_them():
    row = {"messages": [user([{"type": "text", "text": text} for text in "ab"]), assistant("c")]}
    template = each(
        "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | join('+', 'text') }}{% endif %};"
    )
    assert text_of(template, row) == "a+b;⟦c;⟧"


@pytest.mark.parametrize("arguments", ['{"port": "Oban"}', {"port": "Oban"}])
@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        TEXT_ARGUMENTS,
        PLAIN.replace("| tojson }}{% endfor", "| tojson if c.function.arguments is mapping }}{% endfor"),
    ],
)
def test_arguments_take_the_shape_that_the_template_reads(template, arguments):
    text, notes = shown(chat_encoder(template), {"messages": [user("Hi"), assistant("", tool_calls=[call(arguments)])]})
    assert re.search('⟦tide ?{"port": "Oban"}<end>⟧$', text) and not notes


def test_arguments_stay_as_saved_where_the_template_takes_them():
    row = {"messages": [user("Hi"), assistant("", tool_calls=[call('{"port":"Oban"}')])]}
    assert text_of(TEXT_ARGUMENTS, row).endswith('⟦tide {"port":"Oban"}<end>⟧')


def test_older_spellings_and_null_arguments_reach_the_text():
    turns = [{"from": "human", "value": "Hi"}, {"from": "chatgpt", "value": "Yo"}]
    assert text_of(FOUR_ROLES, {"conversations": turns}) == SHOWN
    legacy = [assistant("So.", function_call=call('{"a": 1}')["function"]), {"role": "function", "content": "4 m"}]
    text = text_of(FOUR_ROLES, {"messages": [user("Hi"), *legacy], "functions": [TIDE["function"]]})
    assert text == json.dumps([TIDE]) + '<open>user:Hi<end><open>assistant:⟦So.tide{"a": 1}<end>⟧<open>tool:4 m<end>'
    row = {"messages": [{"role": "developer", "content": "Be"}, assistant(None, tool_calls=[call({"day": None})])]}
    assert text_of(FOUR_ROLES, row) == '<open>system:Be<end><open>assistant:⟦tide{"day": null}<end>⟧'


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (FOUR_ROLES, [user("narrator"), {"role": "narrator", "content": "narrator"}], r"message 2 \(narrator\)"),
        (NO_CALLS, USE, "tool call 1 of message 2"),
        (
            PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            [assistant("", tool_calls=[call({})] * 2)],
            "call 2",
        ),
        (
            PLAIN.replace("in messages", "in messages[-2:]"),
            [user("The same question, at length."), assistant("The same answer, at some length.")] * 2,
            "message 1",
        ),
    ],
)
def test_a_message_or_call_that_the_template_drops_is_refused_or_skipped(template, messages, cause):
    encoder, examples = chat_encoder(template), [{"messages": HI}, split_row({"messages": messages}).example]
    with pytest.raises(InputError, match=f"leaves out .*{cause}"):
        encode_examples(encoder, examples)
    with pytest.raises(InputError, match=f"leaves out .*{cause}"):
        render_conversations(encoder, examples, Report())
    report = Report(skip_bad=True)
    assert [bool(len(one.ids)) for one in encode_examples(encoder, examples, report=report)] == [True, False]
    assert report.facts()["first_skipped"][0] == 1


@pytest.mark.parametrize(
    ("template", "row", "note"),
    [
        (STYLES["thinking"][0], chat("a", "<think>old</think>one", "b", "two"), "leaves out reasoning"),
        (PLAIN, {"messages": [user("a"), assistant("b", reasoning_content="c")]}, "leaves out reasoning"),
        (PLAIN, {"messages": [user("a", name="Zed"), assistant("b")]}, "keys of a message: name"),
        (NO_CALLS, {"messages": HI, "tools": [TIDE]}, "leaves out the definitions of tools"),
        (PLAIN.replace("c.function.arguments | tojson", "''"), {"messages": USE}, "leaves out arguments of a call"),
        (PLAIN.replace("m.content", "m.content | replace('i', '')"), {"messages": HI}, "changes the text of a message"),
        (PLAIN, {"messages": [{"role": "Bob", "content": "a"}, *HI]}, "the role 'bob'"),
        (PLAIN, {"messages": HI, "weight": 0}, "weight, which the model does not see"),
        (PLAIN, {"messages": HI, "documents": ["a"]}, "documents, which the model does not see"),
        (PLAIN, {"question": "a", "choices": ["b"], "answer": "b"}, "choices, which the model does not see"),
        (PLAIN, {"messages": HI, "reward": 0}, "reward, which the model does not see"),
    ],
)
def test_a_lesser_omission_is_noted(template, row, note):
    (found,) = shown(chat_encoder(template), row)[1]
    assert note in found


ONLY_PORT = PLAIN.replace("c.function.arguments | tojson", "c.function.arguments.port")
NO_NULLS = PLAIN.replace(
    "{{ c.function.arguments | tojson }}",
    "{% for key, value in c.function.arguments.items() if value is not none %} {{ key }}={{ value }}{% endfor %}",
)


@pytest.mark.parametrize("spelled", [dict, json.dumps])
@pytest.mark.parametrize(
    ("template", "arguments"),
    [
        (ONLY_PORT, {"port": "Oban", "day": "Monday"}),
        (ONLY_PORT, {"port": "Oban", "day": 3}),
        (NO_NULLS, {"port": "Oban", "day": None}),
        (NO_NULLS, {"day": None}),
    ],
)
def test_an_argument_that_is_lost_where_others_are_printed_is_refused(template, arguments, spelled):
    def row(arguments):
        return {"messages": [user("Hi"), assistant("", tool_calls=[call(spelled(arguments))])]}

    with pytest.raises(InputError, match="leaves out an argument of tool call 1 of message 2"):
        text_of(template, row(arguments))
    assert text_of(template, row({"port": "Oban"})).endswith("Oban<end>⟧")


def test_a_question_is_not_displaced_by_its_input():
    assert text_of(None, {"question": "Why?", "input": "", "output": "So"}) == "<s>Why?\n\n⟦So⟧"
    assert text_of(None, {"query": "Why?", "input": "It", "answer": "So"}) == "<s>Why?\nIt\n\n⟦So⟧"
    assert text_of(None, {"question": "Why?", "input": "Q: Why? A:", "output": "So"}) == "<s>Q: Why? A:⟦So⟧"


def test_a_prompt_that_quotes_messages_is_text():
    assert text_of(None, {"prompt": '[{"role": 1}] Why?', "completion": "So"}) == '<s>[{"role": 1}] Why?⟦So⟧'


def test_a_result_inside_the_assistants_turn_is_not_scored():
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}<result>{{ m.content }}</result>{% else %}"
        "{{ '<open>' + m.role + ':' if loop.first or loop.previtem.role != 'tool' }}"
        + CALLS
        + "{{ '<mid>' if m.tool_calls else m.content + '<end>' }}{% endif %}{% endfor %}"
    )
    expected = '<open>user:Tide?<end><open>assistant:⟦tide{"port": "Oban"}<mid>⟧<result>4 m</result>⟦High.<end>⟧'
    assert text_of(template, {"messages": USE}) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            each("<open>{{ m.role }}:{{ m.content }}{{ '<mid>' if m.role == 'assistant' }}<end>"),
            "<open>user:a<end><open>assistant:⟦b<mid><end>⟧<open>user:c<end><open>assistant:⟦d<mid><end>⟧",
        ),
        (
            each(
                "<open>{{ m.role }}{{ '<mid>final' if m.role == 'assistant' }}:{{ m.content }}"
                "{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}",
                after="{{ '<open>assistant' if add_generation_prompt }}",
            ),
            "<open>user:a<end><open>assistant⟦<mid>final:b<end>⟧<open>user:c<end><open>assistant⟦<mid>final:d</s>⟧",
        ),
        (
            each("{{ '<open>' if m.role == 'user' else '<mid>' }}{{ m.content }}"),
            "<open>a<mid>⟦b<open>⟧c<mid>⟦d⟧",
        ),
        (
            each("{{ '<end>' * (not loop.first) + '<open>' if m.role == 'user' else '<mid>' }}{{ m.content }}", "<s>"),
            "<s><open>a<mid>⟦b<end>⟧<open>c<mid>⟦d⟧",
        ),
        (
            each(
                "<open>{{ m.role }}:{{ '</think>' if m.role == 'assistant' }}{{ m.content }}<end>",
                after="{{ '<open>assistant:<think>' if add_generation_prompt }}",
            ),
            "<open>user:a<end><open>assistant:</think>⟦b<end>⟧<open>user:c<end><open>assistant:</think>⟦d<end>⟧",
        ),
    ],
    ids=["two closers", "a channel", "the next header closes", "closed only by the next turn", "a closed thought"],
)
def test_a_reply_runs_from_the_generation_prompt_through_its_closing_markers(template, expected):
    assert text_of(template, chat("a", "b", "c", "d")) == expected


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (
            "{{ raise_exception('no tools') if not tools }}<open>system:" + PLAIN + "<open>system:Now act.<end>",
            ['tide{"port": "Oban"}<end>', "High.<end>"],
        ),
        (
            each("<open>{{ m.role }}:{{ m.content }}" + CALLS + "{{ '<open>done' if m.tool_calls else '<mid>' }}<end>"),
            ['tide{"port": "Oban"}<open>done<end>', "High.<mid><end>"],
        ),
        (
            PLAIN.replace("{% endfor %}<end>", "{{ ',' + c.id if messages[2:] }}]{% endfor %}<end>"),
            ['tide{"port": "Oban"},call00001]<end>', "High.<end>"],
        ),
    ],
    ids=["needs tools", "an opener in a call", "ids only in earlier calls"],
)
def test_a_call_is_scored_to_the_end_of_its_turn_and_no_further(template, said):
    assert re.findall("⟦(.*?)⟧", text_of(template, {"messages": USE, "tools": [TIDE]})) == said


def test_what_a_template_appends_is_no_part_of_a_last_call():
    template = each("<open>{{ m.role }}:{{ m.content }}" + CALLS + "{{ '<end>' if not m.tool_calls }}")
    assert text_of(template + "<open>system:Act.<end>", {"messages": USE[:2]}).endswith("}⟧<open>system:Act.<end>")


def test_an_empty_reply_that_the_template_writes_differently_keeps_its_closer():
    template = PLAIN.replace("{{ m.content }}", "{{ ' ' + m.content if m.content }}")
    assert text_of(template, chat("a", "")) == "<open>user: a<end><open>assistant:⟦<end>⟧"


def test_a_reply_that_the_template_acts_on_is_still_found():
    template = PLAIN.replace("{{ m.content }}", "{{ '!' if m.content.startswith('Y') }}{{ m.content }}")
    assert text_of(template, {"messages": HI * 2}) == SHOWN.replace("Yo", "!Yo") * 2


def test_a_call_of_which_only_numbers_are_printed_is_scored():
    row = {"messages": [user("Hi"), assistant(None, tool_calls=[call({"a": 1})])]}
    text, notes = shown(chat_encoder(PLAIN.replace("{{ c.function.name }}", "")), row)
    assert text.endswith('assistant:⟦{"a": 1}<end>⟧') and notes == ["leaves out the name of a call"]


def test_a_template_with_strict_turns_and_moving_tools_is_scored():
    template = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('take turns') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
    ) + each("{{ tools | tojson if loop.revindex == 2 }}<open>{{ m.role }}:{{ m.content }}" + CALLS + "<end>")
    text = text_of(template, {"messages": [*USE, *HI], "tools": [TIDE]})
    assert re.findall("⟦(.*?)⟧", text) == ['tide{"port": "Oban"}<end>', "High.<end>", "Yo<end>"]


@pytest.mark.parametrize("name", ["llama2", "metaspace-first-split", "metaspace-always-whole", "prefix-space", "gpt2"])
@pytest.mark.parametrize(
    ("prompt", "response"), [("So:\n", "Herring"), ("So: ", "hi"), ("So:", " cat"), ("a", "\n\nb")]
)
def test_a_response_continues_its_prompt_with_no_dummy_space(name, prompt, response):
    encoder = encoder_of(name)
    (masked,) = encode_examples(encoder, [{"prompt": prompt, "response": response}])
    assert encoder.tokenizer.decode(masked.ids, skip_special_tokens=True).lstrip(" ") == prompt + response
    assert masked.sizes[masked.scored].sum() == len(response)


def test_unrelated_chats_do_not_overlap_through_the_templates_own_text():
    encoder = chat_encoder("<open>system:You are the cat that sat on a mat, and you answer in few words.<end>" + PLAIN)
    examples = [chat("What is the tide in Oban?", "It is high at noon."), chat("What is a tern?", "A bird of the sea.")]
    one, other = (masked.ids for masked in encode_examples(encoder, examples))
    assert shared_ngrams([one], [other]).other[1] > 0
    one, other = (without_runs(ids, boilerplate(encoder)) for ids in (one, other))
    assert shared_ngrams([one], [other]).other[1] == 0
    assert shared_ngrams([one], [one]).other == (len(one) - 12, len(one) - 12)


def random_row(draw):
    def word():
        return draw.choice(["a", "the cat", "user", "assistant", "tide", "1", "<end>", "Oban", 'é\n"x"'])

    def reply():
        calls = [call({"port": word(), "n": draw.choice([77, None, True])}, at) for at in range(draw.randrange(3))]
        more = draw.choice([{}, {"reasoning_content": word()}, {"weight": 1}])
        turn = assistant(draw.choice([word(), [{"type": "text", "text": word()}]]), tool_calls=calls, **more)
        return [turn, *(result(word(), at) for at in range(len(calls)))]

    shapes = [
        {"messages": [user(word()), *reply(), user(word()), *reply()]},
        {"prompt": [user(word())], "completion": reply()},
        {"prompt": word(), "completion": word()},
        {"instruction": word(), "input": word(), "output": word()},
    ]
    names = ["system", "instruction", "prompt", "input", "context", "response", "chosen", "question"]
    extras = {name: word() for name in names} | {"history": [[word(), word()]]}
    extras |= {"tools": [{"name": "tide", "description": word()}], "chat_template_kwargs": {"mode": word()}}
    return dict(draw.sample(sorted(extras.items()), draw.randrange(3))) | draw.choice(shapes)


def cells(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from cells(item)
        elif key not in ("id", "tool_call_id", "type"):
            yield value, key


@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        FOUR_ROLES,
        NO_CALLS,
        ONLY_PARTS,
        TEXT_ARGUMENTS,
        STYLES["thinking"][0],
        PLAIN.replace("| tojson }}{%", ".port }}{%").replace(" .", "."),
        None,
    ],
    ids=range(8),
)
@pytest.mark.usefixtures("in_ci")
def test_no_cell_can_change_without_changing_the_tokens_or_being_refused_or_noted(template):
    draw, encoder, compared = random.Random(12), chat_encoder(template), 0

    def outcome(row):
        try:
            return shown(encoder, copy.deepcopy(row))
        except (ValueError, InputError):
            return None

    for _ in range(40):
        row = random_row(draw)
        before = outcome(row)
        for holder, key in draw.sample(list(cells(row)), 2):
            kept = holder[key]
            holder[key] = "changed" if isinstance(kept, str) else 0
            after = outcome(row)
            assert after is None or after[1] or before is None or after[0] != before[0], row
            compared += after is not None
            holder[key] = kept
    assert compared >= 10


SWEEP = {
    "plain": chat("Q1", "A1"),
    "turns": chat("Q1", "A1", "Q2", "A2"),
    "system": {"system": "Q0", **chat("Q1", "A1")},
    "reasoning": {"messages": [user("Q1"), assistant("A1", thinking="T1"), user("Q2"), assistant("A2", thinking="T2")]},
    "tools": {
        "messages": [user("Q1"), assistant("", tool_calls=[call({"port": "A1"})]), result("Q2"), assistant("A2")],
        "tools": [TIDE],
    },
}


@pytest.mark.parametrize("kind", SWEEP)
def test_real_templates_score_their_replies_and_nothing_else(kind):
    """LOSSBOOK_CHAT_TEMPLATES names a folder of .jinja files, such as `chat_templates` in TRL's package."""
    if not (folder := os.environ.get("LOSSBOOK_CHAT_TEMPLATES")):
        pytest.skip("LOSSBOOK_CHAT_TEMPLATES is not set")
    example, encoder, scored = split_row(SWEEP[kind]).example, chat_encoder("the sweep's own"), 0
    words = set(re.findall(r"\b[AQ]\d\b", json.dumps(example)))
    for path in sorted(Path(folder).glob("*.jinja")):
        encoder.tokenizer.chat_template = source = path.read_text()
        template = ChatTemplate(encoder)
        try:
            layout = render(template, example).layout
        except TemplateError:
            try:
                text = template.render(example)
            except TemplateError:
                continue
            assert any(word not in text for word in words), path.name
            continue
        spans = SpanFinder(template).spans(layout)
        said = "|".join(layout.text[start:end] for start, end in spans)
        assert {word for word in words if word in said} == {word for word in words if word[0] == "A"}, path.name
        if "endgeneration" in source:  # its author has marked the replies, so they must end at the same places
            marked = re.sub(r"(\{%-?\s*)generation", r"\1call bracket()", source).replace("endgeneration", "endcall")
            encoder.tokenizer.chat_template = "{% macro bracket() %}{{ caller() }}⟧{% endmacro %}" + marked
            *pieces, _ = ChatTemplate(encoder).render(layout.example).split("⟧")
            ends = {len("".join(pieces[: at + 1]).rstrip()) for at in range(len(pieces))}
            assert {len(layout.text[:end].rstrip()) for _, end in spans} <= ends, path.name
        scored += 1
    assert scored


FAULTS = {
    "alpaca_instruction_dropped": ["French.\nGood morning<|shut|><|open|>assistant:⟦Bonjour<|shut|>⟧", "fish.<|shut|>"],
    "dpo_prompt_dropped": ["Name a fish.<|shut|><|open|>assistant:⟦Herring<|shut|>⟧"],
    "weight_zero_scored": ["assistant:5<|shut|><|open|>user:Again<|shut|><|open|>assistant:⟦4<|shut|>⟧"],
    "turn_loss_mask": ["assistant:5<|shut|><|open|>user:Again<|shut|><|open|>assistant:⟦4<|shut|>⟧"] * 2,
    "template_kwargs_ignored": ["mode=direct"],
    "parts_template_empty": ["user:Name a fish.<|shut|><|open|>assistant:⟦Herring<|shut|>⟧"],
    "turns_and_arguments_vanish": ["⟦Hello there", '⟦Checking.tide{"port": "Oban"}', '"day": null}<|shut|>⟧'],
    "tool_result_scored": ["⟦<|call|>Oban<|/call|>⟧<|result|>4.2 metres<|/result|>⟦High.<|shut|>⟧"],
    "end_of_turn_unscored": ["assistant:⟦Hello<|said|><|shut|>⟧"],
    "harmony_channel_unscored": ["assistant⟦<|lane|>final<|say|>Hello<|shut|>⟧"],
    "mistral_tools_refused": ["⟦tide<|shut|>⟧<|open|>tool:4.2 metres<|shut|><|open|>assistant:⟦High.<|shut|>⟧[tools]"],
    "string_arguments_refused": ['⟦call {"port": "Oban"}<|shut|>⟧'],
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_reference_rows_score_what_they_should(reference_data, name):
    folder = reference_data / "faults" / name
    template = ChatTemplate(chat_encoder((folder / "template.jinja").read_text()))
    lines = [line for file in sorted(folder.glob("*.jsonl")) for line in file.read_text().splitlines()]
    for line, expected in zip(lines, FAULTS[name], strict=True):
        row = json.loads(line)
        example = split_row(row, "chosen" if "chosen" in row else None).example
        layout = render(template, example if "messages" in example else chat(*example.values())).layout
        text = layout.text
        for start, end in reversed(SpanFinder(template).spans(layout)):
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        assert expected in text
