"""K3's chat format, for the requests that the corpus makes."""

import json
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

Json = dict[str, Any]

TOOLS_NOTE = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
EFFORT_NOTE = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
TOOL_CHOICE_NOTES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}


class Special(IntEnum):
    """Special tokens, counted from the first of the 256."""

    BOS = 0
    EOS = 1
    END_OF_MESSAGE = 2
    OPEN = 3
    CLOSE = 4
    SEPARATOR = 5
    MEDIA_PAD = 21
    MASK = 253
    PAD = 255


@dataclass
class Document:
    """Segments, each of which is encoded on its own, and whether the model is to write it."""

    segments: list[tuple[str | Special, bool]] = field(default_factory=list)
    writing: bool = False

    def add(self, *parts: str | Special) -> None:
        self.segments += [(part, self.writing) for part in parts]

    def open(self, tag: str, **attributes: str) -> None:
        self.add(Special.OPEN, tag)
        for key, value in attributes.items():
            self.add(f" {key}", '="', value, '"')
        self.add(Special.SEPARATOR)

    def close(self, tag: str) -> None:
        self.add(Special.CLOSE, tag, Special.SEPARATOR)

    def end_message(self) -> None:
        self.close("message")
        self.add(Special.END_OF_MESSAGE)
        self.writing = False

    def message(self, text: str, **attributes: str) -> None:
        self.open("message", **attributes)
        self.add(text)
        self.end_message()

    def begin_reply(self, thinking: bool) -> None:
        self.open("message", role="assistant")
        self.open("think" if thinking else "response")

    def reply(self, message: Json, thinking: bool) -> None:
        self.begin_reply(thinking)
        # A turn whose reasoning the client dropped is no example to follow.
        self.writing = not thinking or "reasoning_content" in message
        if thinking:
            self.add(message.get("reasoning_content", ""))
            self.close("think")
            self.open("response")
        self.add(message["content"])
        self.close("response")
        if calls := message.get("tool_calls"):
            self.open("tools")
            for index, call in enumerate(calls, 1):
                self.call(call["function"], index)
            self.close("tools")
        self.end_message()

    def call(self, function: Json, index: int) -> None:
        self.open("call", tool=function["name"], index=str(index))
        for key, value in function["arguments"].items():
            self.open("argument", key=key, type="string" if isinstance(value, str) else "number")
            self.add(str(value))
            self.close("argument")
        self.close("call")


def render(request: Json, reply: Json | None = None) -> Document:
    """The prompt of an OpenAI request body, followed by the reply if there is one."""
    document = Document()
    effort = request.get("chat_template_kwargs", {}).get("thinking_effort", request.get("reasoning_effort", "max"))
    thinking = effort != "none"
    if tools := request.get("tools"):
        declared = json.dumps(tools, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        document.message(TOOLS_NOTE.format(declared), role="system", type="tool-declare")
    if thinking and effort:
        document.message(EFFORT_NOTE.format(effort), role="system", type="thinking-effort")

    results = 0
    for message in request["messages"]:
        if message["role"] == "assistant":
            results = 0
            document.reply(message, thinking)
        elif message["role"] == "tool":
            results += 1
            document.message(message["content"], role="tool", tool=message["name"], index=str(results))
        else:
            document.message(message["content"], role=message["role"])

    if note := TOOL_CHOICE_NOTES.get(request.get("tool_choice", "auto")):
        document.message(note, role="system", type="tool-choice")
    if reply:
        document.reply(reply, thinking)
    else:
        document.begin_reply(thinking)
    return document
