"""Rows of supervised data, in the formats of TRL, Axolotl, LLaMA-Factory and OpenAI, as one form: the SFT example.

An SFT example is JSON data, one of

    {"messages": [...]}                  with "tools", "scored_from" and the template's "variables" where they apply
    {"prompt": text, "response": text}   with a "reward", if it has one
    {"instruction": text, "response": text}     a conversation for a model with a chat template, else a pair

`scored_from` is the first message that counts, when a prompt given as messages holds assistant turns of its own.
`"scored": false` marks an example that is no target. Templates print tools and arguments in the order of their keys, so
whatever stores an example must keep that order.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lossbook.tasks.tokenization.chat.messages import (
    FLAGS,
    MEDIA,
    REASONING,
    WEIGHT_SPELLINGS,
    Message,
    boolean,
    objects,
    parse_messages,
    unknown_switches,
    without_nulls,
)

Example = dict[str, Any]

_CONVERSATIONS = ("conversations", "messages", "conversation")
_PROMPTS = ("instruction", "prompt", "input", "question", "query")
_RESPONSES = ("completion", "response", "output", "answer")
_PREFERENCES = ("chosen", "rejected", "preferred_output", "non_preferred_output")
_SETTINGS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
_TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "labels")
# Columns that mean something to a trainer. One that is not used is named in a note.
_MEANINGFUL = {*_CONVERSATIONS, *_PROMPTS, *_RESPONSES, *_PREFERENCES, *_SETTINGS, "context", "segments", "reward"}
_MEANINGFUL |= {*REASONING, *FLAGS, "documents", "chat_template", "enable_thinking", "rejected_response", "completions"}
_MEANINGFUL |= {"choices", "explanation", "solution", "reflection", "corrected", "revision"}  # Axolotl's other formats
# A CSV file has messages as text. Python's own spelling counts too, so that it is refused and not scored as prose.
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
_LIST_OF_MESSAGES = re.compile(rf"""(?s)(?=\s*\[.*["'](?:role|from)["'])(?=.*\]\s*\Z){_MESSAGES.pattern}""")
_KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
# Arguments of apply_chat_template that are no variables of a template.
_NOT_VARIABLES = {"messages", "conversation", "conversations", "chat_template", "add_generation_prompt", "tokenize"}
_NOT_VARIABLES |= {"continue_final_message", "truncation", "padding", "max_length", "tools"}


@dataclass(frozen=True)
class Split:
    example: Example
    others: dict[str, Any]  # the columns that the catalog keeps beside the document
    columns: dict[str, list[str]]  # those that made the prompt, the response and the mask
    notes: list[str]  # each completes "N rows have ..."


def split_row(values: Mapping[str, Any], field: str | None = None) -> Split:
    """`field` names the column of the conversation, or of the response. A bad row is a ValueError."""
    row = _Row(values)
    row.refuse_what_is_not_text()
    example = row.example(field)
    if row.is_undesirable():
        example["scored"] = False
    used = {column for columns in (*row.columns.values(), row.repeated) for column in columns}
    unused = [column for name, column in row.names.items() if name in _MEANINGFUL and column not in used]
    if unused := [column for column in unused if _filled(values[column])]:
        row.notes.append(f"{_and(unused)}, which the model does not see")
    return Split(example, row.others, row.columns, row.notes)


class _Row:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values, self.others = values, dict(values)
        # The columns that are not null, in any letter case. The exact spelling wins.
        self.names: dict[str, str] = {}
        for column, value in values.items():
            if value is not None and ((name := column.lower()) == column or name not in self.names):
                self.names[name] = column
        self.columns: dict[str, list[str]] = {"prompt": [], "response": [], "mask": []}
        self.notes: list[str] = []
        self.repeated: list[str] = []  # columns that hold a copy of a message

    def get(self, name: str) -> Any:
        return self.values[self.names[name]] if name in self.names else None

    def filled(self, *names: str) -> list[str]:
        return [name for name in names if name in self.names and _filled(self.get(name))]

    def use(self, name: str, *parts: str, keep: bool = False) -> Any:
        """With `keep` it stays among the other columns. A score's id covers those, so that choice must never change."""
        column = self.names[name]
        for part in parts:
            self.columns[part].append(column)
        if not keep:
            self.others.pop(column, None)
        return self.values[column]

    def refuse_what_is_not_text(self) -> None:
        for name in self.filled(*MEDIA, *_TOKEN_MASKS):
            value = self.get(name)
            if name in MEDIA:
                raise ValueError(f"the row has {name}, and only text can be scored; drop the column to score without")
            if name != "labels" or (isinstance(value, list) and isinstance(value[0], int)):
                raise ValueError(f"{name} masks token ids, and this row is text; give its input_ids, or drop {name}")

    def example(self, field: str | None) -> Example:
        if field is not None:
            name = field.lower()
            if self.values.get(field) is not None:
                self.names[name] = field
            if name not in self.names:
                raise ValueError(f"the column {field!r} is missing or null; the row has {self._listing()}")
            if name in _CONVERSATIONS or _is_turns(self.get(name), _MESSAGES):
                return self._from_messages(name, whole=name in _CONVERSATIONS)
            return self._from_columns(name)
        for name in _CONVERSATIONS:
            if self.get(name) not in (None, ""):
                return self._from_messages(name, whole=True)
        return self._from_columns(self._response_name())

    def is_undesirable(self) -> bool:
        """KTO's verdict on the response."""
        for name in self.filled("kto_tag", "label"):
            verdict = boolean(self.get(name))
            if name == "label" and str(self.get(name)).strip().lower() not in ("true", "false"):
                if verdict is False and "completion" in self.names:
                    raise ValueError("label 0 is a class, or KTO's verdict: write false for KTO, or rename the column")
                continue
            if verdict is None:
                raise ValueError(f"kto_tag must be true or false, not {self.get(name)!r}")
            self.use(name, "mask", keep=True)
            if not verdict:
                self.notes.append(f"{name} false, which marks an undesirable response: it is not scored")
                return True
        return False

    def _response_name(self) -> str:
        present = [name for name in _RESPONSES if name in self.names]
        if "prompt" not in self.names and "output" in present:
            present.insert(0, "output")
        if not present:
            self._refuse_preferences()
            raise self._shapeless()
        name = present[0]
        for other in self.filled("completion", "response", "output"):
            if self.get(other) != self.get(name):
                raise ValueError(f"both {name} and {other} could be the response; choose one with --field")
        return name

    def _refuse_preferences(self) -> None:
        if sides := [self.names[name] for name in self.filled(*_PREFERENCES)]:
            raise ValueError(f"the row has {_and(sides)}; say which to score, as in --field {sides[0]}")

    def _from_messages(self, name: str, *, whole: bool) -> Example:
        """A column of messages: a whole conversation, one that awaits its response, or the response alone."""
        messages = parse_messages(self.use(name, "response"), name)
        if whole and messages[-1]["role"] != "assistant":
            if replies := self.filled(*_RESPONSES):
                if not any(_says(message, self.get(replies[0])) for message in messages):
                    self.columns["prompt"].append(self.columns["response"].pop())
                    return self._conversation(
                        messages, _turns(self.use(replies[0], "response"), "assistant", replies[0])
                    )
            else:
                self._refuse_preferences()
        source = next((one for one in self.filled(*_CONVERSATIONS, *_PROMPTS) if one != name), None)
        if source is not None and messages[0]["role"] == "assistant" and not (whole and len(messages) > 1):
            return self._conversation(self._asked(source), messages)
        self.columns["prompt"].append(self.names[name])
        if not whole and name != "prompt" and self.filled("prompt") and _is_turns(self.get("prompt")):
            asked = parse_messages(self.get("prompt"), "prompt")
            repeated = without_nulls(asked) == without_nulls(messages[: len(asked)])
            if len(asked) * repeated < len(messages):
                self.use("prompt", "prompt", keep=True)
                return self._conversation(asked, messages[len(asked) * repeated :])
        if self.filled("prompt") and any(_says(message, self.get("prompt")) for message in messages):
            self.repeated.append(self.names["prompt"])
        return self._conversation([], messages)

    def _from_columns(self, response_name: str) -> Example:
        """A response in a column of its own, and whatever asks for it."""
        name = self._prompt_name(response_name)
        response = self.use(response_name, "response")
        if name in _CONVERSATIONS or _is_turns(self.get(name)) or isinstance(response, list | dict):
            return self._conversation(self._asked(name), _turns(response, "assistant", response_name))
        if not isinstance(response, str):
            raise ValueError(f"{response_name} must be text or a list of messages, not {type(response).__name__}")
        prompt, settings = self._prompt_text(name), self.filled(*_SETTINGS)
        is_instruction = name not in ("prompt", "input")
        if self.get("reward") not in (None, ""):
            if settings:
                raise ValueError(f"a row with a reward is plain text, with no place for {settings[0]}")
            reward = _reward(self.use("reward", "mask"))
            return {"prompt": prompt + "\n\n" * is_instruction, "response": response, "reward": reward}
        if "reward" in self.names:
            self.use("reward")
        if not settings:
            return {"instruction" if is_instruction else "prompt": prompt, "response": response}
        if not is_instruction:
            self.notes.append(f"{_and(settings)}, so the prompt and response go through the chat template")
        return self._conversation(_turns(prompt, "user", name), _turns(response, "assistant", response_name))

    def _prompt_name(self, response_name: str) -> str:
        present = [name for name in (*self.filled(*_CONVERSATIONS), *_PROMPTS) if name in self.names]
        if "prompt" in present and response_name != "output":
            present.insert(0, "prompt")
        elif "input" in present and "instruction" not in present and response_name == "output":
            present.insert(0, "input")
        name = next((name for name in present if name != response_name), None)
        if name is None:
            raise self._shapeless()
        if name == "input" and isinstance(given := self.get(name), str):  # it may only add to a question
            asks = (one for one in self.filled("question", "query") if one != response_name)
            return next((one for one in asks if str(self.get(one)).strip() not in given), name)
        return name

    def _asked(self, name: str) -> list[Message]:
        value = self.get(name)
        if isinstance(value, dict) and "messages" in value:  # OpenAI's preference files
            messages = parse_messages(self.use(name, "prompt")["messages"], name)
            return [messages[0] | {"tools": value.get("tools")}, *messages[1:]]
        if name in _CONVERSATIONS or _is_turns(value):
            return parse_messages(self.use(name, "prompt"), name)
        return _turns(self._prompt_text(name), "user", name)

    def _prompt_text(self, name: str) -> str:
        """For Alpaca's instruction, with the input on a line of its own."""
        names = [name, *(self.filled("input", "context")[:1] if name not in ("prompt", "input") else ())]
        texts = [self.use(one, "prompt") for one in names]
        for one, text in zip(names, texts, strict=True):
            if not isinstance(text, str):
                raise ValueError(f"{one} must be text or a list of messages, not {type(text).__name__}")
        prompt = "\n".join(filter(None, texts))
        for other in self.filled("instruction", "prompt", "input"):
            text = str(self.get(other))
            # One is often the other in a template.
            if other not in names and text.strip() not in prompt and not all(one and one in text for one in texts):
                raise ValueError(f"both {name} and {other} could be the prompt; join them, or drop or rename one")
        return prompt

    def _conversation(self, asked: list[Message], answered: list[Message]) -> Example:
        messages = [*self._history(), *asked, *answered]
        tools = self._tools(messages)
        for name in self.filled("system", "system_prompt"):
            system = self.get(name)
            if not isinstance(system, str):
                raise ValueError(f"{name} must be text, not {type(system).__name__}")
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": self.use(name, "prompt")})
            elif _says(messages[0], system):
                self.use(name, "prompt", keep=True)
            else:
                raise ValueError(f"the column {name} and the first message are two different system prompts")
        example: Example = {"messages": messages} | ({"tools": tools} if tools else {})
        if any(message["role"] == "assistant" for message in asked):
            example["scored_from"] = len(messages) - len(answered)
        if variables := self._variables():
            example["variables"] = variables
        holder = self.columns["response"][0]
        self.columns["mask"] += sorted({f"{holder}.{key}" for one in messages for key in one if key in FLAGS})
        for message in messages:
            if any(boolean(message.get(key)) is False for key in WEIGHT_SPELLINGS) and message["role"] == "assistant":
                message["weight"] = 0
        if switches := sorted({key[:40] for message in messages for key in unknown_switches(message)}):
            self.notes.append(f"replies with {_and(switches)}, which is not read as a mask; weight 0 masks a reply")
        if strange := sorted({message["role"][:40] for message in messages} - _KNOWN_ROLES):
            self.notes.append(f"turns of the role {strange[0]!r}, which are context and are not scored")
        return example

    def _history(self) -> list[Message]:
        """LLaMA-Factory's earlier turns, which it trains on too."""
        if not self.filled("history"):
            return []
        history = self.use("history", "prompt", "response")
        pairs = _json(history, "history") if isinstance(history, str) else history
        if not (isinstance(pairs, list) and all(isinstance(pair, list) for pair in pairs)):
            return parse_messages(history, "history")
        if not all(len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in pairs):
            raise ValueError("history must be a list of [instruction, response] pairs")
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]

    def _tools(self, messages: list[Message]) -> list[dict[str, Any]] | None:
        # Some datasets keep the tools in the system turn.
        given = [message.pop("tools") for message in messages if "tools" in message]
        if "tools" in self.names:
            given.insert(0, self.use("tools", *("prompt" for _ in self.filled("tools"))))
        if self.filled("functions"):
            functions = objects(self.use("functions", "prompt", keep=True), "functions")
            given.append([one if "function" in one else {"type": "function", "function": one} for one in functions])
        lists = [tools for one in given if _filled(one) and (tools := objects(one, "tools"))]
        if any(without_nulls(tools) != without_nulls(lists[0]) for tools in lists[1:]):
            raise ValueError("the row gives two different lists of tools, and a template takes one")
        return lists[0] if lists else None

    def _variables(self) -> dict[str, Any]:
        variables = {}
        if self.filled("chat_template_kwargs"):
            given = self.use("chat_template_kwargs", "prompt", keep=True)
            given = _json(given, "chat_template_kwargs") if isinstance(given, str) else given
            if not isinstance(given, dict):
                raise ValueError("chat_template_kwargs must be an object")
            variables = {key: value for key, value in given.items() if value is not None}
            if wrong := [key for key in variables if key in _NOT_VARIABLES or key.startswith("return_")]:
                raise ValueError(f"chat_template_kwargs sets {wrong[0]}, which is no variable of a template")
        documents = self.get("documents")
        if documents and isinstance(documents, list) and all(isinstance(one, dict) for one in documents):
            variables["documents"] = self.use("documents", "prompt", keep=True)
        return variables

    def _shapeless(self) -> ValueError:
        return ValueError(
            "expected messages, conversations, prompt and completion, input and output, or instruction and output, "
            f"none of them null, but the row has {self._listing()}; --field names a conversation or a response"
        )

    def _listing(self) -> str:
        return ", ".join(name + " (null)" * (value is None) for name, value in self.values.items()) or "no columns"


def _filled(value: Any) -> bool:
    """Not empty, nor as a CSV file or pandas spells that."""
    return value not in (None, "", [], {}, "[]", "{}") and value == value


def _is_turns(value: Any, spelling: re.Pattern[str] = _LIST_OF_MESSAGES) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and spelling.match(value) is not None)


def _turns(value: Any, role: str, name: str) -> list[Message]:
    return parse_messages(value if _is_turns(value) else [{"role": role, "content": value}], name)


def _says(message: Message, text: Any) -> bool:
    return isinstance(text, str) and str(message.get("content")).strip() == text.strip()


def _json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is text, and not JSON: {text[:40]!r}") from error


def _reward(value: Any) -> float:
    try:
        reward = float(value)
    except (TypeError, ValueError, OverflowError):
        reward = math.nan
    if not math.isfinite(reward):
        raise ValueError(f"the reward must be a finite number, not {value!r}")
    return reward


def _and(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
