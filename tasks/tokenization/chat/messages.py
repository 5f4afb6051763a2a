"""Messages in their many spellings, under the keys that chat templates read. A bad message is a ValueError.

Content and the arguments of calls stay as they were saved, since only the template knows which shape it takes.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")
# Whether a turn is trained on, as OpenAI, Axolotl, ms-swift and torchtune say it, and the value that means yes.
FLAGS = {"weight": True, "train": True, "training": True, "loss": True, "masked": False}
WEIGHT_SPELLINGS = ("loss_mask", "trainable")  # an example says `weight` too where one of these masks a turn
FLAGS |= dict.fromkeys(WEIGHT_SPELLINGS, True)
# Any other key with such a word in it may be a mask, and nothing says which of its values means yes.
_MASK_WORD = re.compile(r"mask|loss|train|weight|learn|supervis|label|target|grad|ignor|skip|[ie][nx]clude", re.I)
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool", "tool_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing"), "assistant")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def parse_messages(value: Any, name: str) -> list[Message]:
    turns = objects(value, name)
    if not turns:
        raise ValueError(f"{name} holds no messages")
    messages = [_message(turn, f"message {number} of {name}") for number, turn in enumerate(turns, 1)]
    if any(turn.get("function_call") for turn in turns):  # the results must take the newer form with their calls
        return [message | {"role": "tool"} if message["role"] == "function" else message for message in messages]
    return messages


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and all(
        boolean(message[key]) == FLAGS[key] for key in message.keys() & FLAGS.keys()
    )


def boolean(value: Any) -> bool | None:
    """True or false, also as a number or as a CSV file has it; None for anything else."""
    return _BOOLEANS.get(str(value).strip().lower())


def is_parts(content: Any) -> bool:
    """Whether content is a list of parts, and not a tool's result that happens to be a list."""
    return isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and isinstance(part.get(part_key(part)), str))
        for part in content
    )


def part_key(part: dict[str, Any]) -> str | None:
    """The key that holds a part's text."""
    return "text" if part.get("type") in _TEXT_PARTS else "thinking" if part["type"] == "thinking" else None


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects from data or from JSON text. One object counts as a list of one."""
    items = _parse(value, name) if isinstance(value, str) else value
    items = items if isinstance(items, list | tuple) else [items]
    items = [_parse(item, name) if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name} must be a list of objects")
    return items


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _message(given: dict[str, Any], name: str) -> Message:
    turn = _present(given)
    role = _take(turn, "role") or _take(turn, "from")
    if not isinstance(role, str):
        raise ValueError(f"{name} has no role (or from)")
    role, content = role.lower(), _take(turn, "content")
    content = _take(turn, "value") if content is None else content
    calls = []
    if turn:
        given_calls = (_take(turn, "tool_calls"), _take(turn, "function_call"))
        calls = [call for some in given_calls if some for call in objects(some, f"the tool calls of {name}")]
    if role in ("function_call", "tool_call") and content:
        role, calls, content = "assistant", objects(content, f"the tool calls of {name}") + calls, None
    message: Message = {"role": _ROLES.get(role, role)}
    if content is not None:
        message["content"] = content if isinstance(content, str) else _content(content, message["role"], name)
    elif not (calls or any(turn.get(key) for key in (*REASONING, "function_calls"))):
        raise ValueError(f"{name} has no content (or value)")
    if calls:
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
    if turn:
        _check_keys(turn, message["role"], name)
    # Other keys, such as reasoning_content and tool_call_id, are the template's business.
    return message | {key: value for key, value in turn.items() if key not in message}


def _check_keys(turn: dict[str, Any], role: str, name: str) -> None:
    for key, value in turn.items():
        if key in FLAGS and boolean(value) is None:
            raise ValueError(f"{name} has {key} {value!r}, and a turn is scored wholly or not at all: give 0 or 1")
        if key in FLAGS and role != "assistant" and boolean(value) == FLAGS[key]:
            raise ValueError(f"{name} is a {role} turn whose {key} asks for a loss, and only replies are scored")
        _refuse_unknown_mask(key, value, name)
        if value and key in MEDIA:
            raise ValueError(f"{name} has {key}, and only text can be scored")
        if value and key == "tool_responses":
            raise ValueError(f"{name} holds tool_responses: give each result as a message with the role tool")


def _refuse_unknown_mask(key: str, value: Any, name: str) -> None:
    is_setting = boolean(value) is not None or isinstance(value, float | int) or (value and not isinstance(value, str))
    if key not in FLAGS and _MASK_WORD.search(key) and is_setting:
        raise ValueError(
            f"{name} has {key}, which may be a mask, and a turn is scored wholly or not at all: "
            "give weight 0 or 1 in its place, or drop it"
        )


def unknown_switches(message: Message) -> list[str]:
    """A reply's other keys that hold true or false, such as `toxic`."""
    keys = message.keys() - FLAGS.keys() - {"content", "name", "id"} if message["role"] == "assistant" else ()
    return sorted(key for key in keys if isinstance(message[key], int) and message[key] in (0, 1))


def _content(content: Any, role: str, name: str) -> Any:
    parts = content if isinstance(content, list) else [content]
    parts = [_present(part) if isinstance(part, dict) else part for part in parts]
    described = [part for part in parts if isinstance(part, dict)]
    if is_parts(parts) and not (role == "tool" and any(part.keys() - {"type", "text"} for part in described)):
        if any(boolean(part[key]) != FLAGS[key] for part in described for key in part.keys() & FLAGS.keys()):
            raise ValueError(f"a part of {name} is masked, and a turn is scored wholly or not at all")
        for key, value in (item for part in described for item in part.items()):
            _refuse_unknown_mask(key, value, f"a part of {name}")
        return parts
    if role == "tool" and not any(str(part.get("type")).removeprefix("input_").startswith(MEDIA) for part in described):
        return content  # a result that is data
    raise ValueError(f"the content of {name} must be text, or a list of text parts")


def _tool_call(given: dict[str, Any], name: str) -> dict[str, Any]:
    """Under `function`, where chat templates look for it."""
    call = _present(given)
    if not isinstance(call.get("function"), dict):
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: call[key] for key in call.keys() & {"id"}} | {"type": "function", "function": function}
    function = call["function"] = _present(call["function"])
    if not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call of {name} has no name")
    if "arguments" not in function:
        function["arguments"] = function.pop("parameters", {})
    return call


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _take(turn: dict[str, Any], name: str) -> Any:
    """By the exact spelling first, else in any letter case."""
    return turn.pop(name if name in turn else next((key for key in turn if key.lower() == name), name), None)


def _parse(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be a list of objects, or JSON text of one, not {text[:40]!r}") from error
