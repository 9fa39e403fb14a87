"""Rendering a chat with the model's own template, the same on any day."""

import datetime
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from padless.util.errors import BadRow, PadlessError, warn_once

# For a tokenizer without a template Foundry uses ChatML, and so do we.
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Arguments of `apply_chat_template`, which a row must not be able to set.
_NOT_VARIABLES = {
    *("chat_template", "conversation", "messages", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("return_dict", "return_tensors", "return_assistant_tokens_mask", "padding", "truncation", "max_length"),
}


class ChatTemplate:
    def __init__(self, given: str | None, variables: Mapping[str, Any], date: datetime.date, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._chosen = _read(given, tokenizer)
        self.text = self._chosen or tokenizer.chat_template
        self._variables = {"date_string": f"{date:%d %b %Y}", "strftime_now": date.strftime}
        self._variables.update(variables)

    def render(
        self, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any], *, opens_reply: bool
    ) -> str:
        """`variables` are the row's own."""
        for name in variables.keys() & _NOT_VARIABLES:
            raise BadRow(f"`chat_template_kwargs.{name}` is not a variable of the template. Remove it.")
        if not self.text:
            warn_once(
                "The tokenizer has no chat template, so chats are written as ChatML. `chat_template` sets another."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._chosen if self.text else _CHATML,
                add_generation_prompt=opens_reply,
                tokenize=False,
                **{"tools": tools, **self._variables, **variables},
            )
        except jinja2.TemplateSyntaxError as error:
            raise PadlessError(f"The chat template has an error on line {error.lineno}: {error}") from None
        except Exception as error:  # A template can fail in any way that Python can.
            raise BadRow(
                f"The chat template refuses this chat: {str(error).rstrip('.')}. Reshape it, or set `chat_template`."
            ) from None


def _read(given: str | None, tokenizer: Any) -> str | None:
    """`chat_template` is a template, a file that holds one, or the name of one of the tokenizer's."""
    if given is None or re.search(r"\{[{%]", given):
        return given
    if isinstance(tokenizer.chat_template, dict) and given in tokenizer.chat_template:
        return tokenizer.chat_template[given]
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PadlessError(f"`chat_template` is neither a Jinja template nor a UTF-8 file: {error}") from None
