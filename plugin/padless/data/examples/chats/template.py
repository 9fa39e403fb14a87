"""Rendering a chat with the model's own template, the same on any day."""

import datetime
import re
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from padless.data.examples.chats.turns import JsonObject, Tools
from padless.util.errors import BadRow, PadlessError, warn_once

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
    """The template that `chat_template` names, or else the tokenizer's, with the variables that all rows share."""

    def __init__(
        self, setting: str | None, variables: JsonObject, date: datetime.date, tokenizer: "PreTrainedTokenizerBase"
    ) -> None:
        self._tokenizer = tokenizer
        self._override = _read_setting(setting, tokenizer)
        # A tokenizer may have several templates, by name.
        self.text: str | dict[str, str] | None = self._override or tokenizer.chat_template
        self._variables = {"date_string": f"{date:%d %b %Y}", "strftime_now": date.strftime, **variables}

    def render(
        self, messages: list[JsonObject], tools: Tools, row_variables: JsonObject, *, add_generation_prompt: bool
    ) -> str:
        """Returns the text of these messages. Raises `BadRow` if the template refuses them."""
        if reserved := row_variables.keys() & _NOT_VARIABLES:
            raise BadRow(f"`chat_template_kwargs.{min(reserved)}` is not a variable of the template. Remove it.")
        if not self.text:
            warn_once(
                "The tokenizer has no chat template, so chats are written as ChatML. `chat_template` sets another."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._override if self.text else _CHATML,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **{"tools": tools, **self._variables, **row_variables},
            )
        except jinja2.TemplateSyntaxError as error:
            raise PadlessError(f"The chat template has an error on line {error.lineno}: {error}") from None
        except Exception as error:  # A template can fail in any way that Python can.
            raise BadRow(
                f"The chat template refuses this chat: {str(error).rstrip('.')}. Reshape it, or set `chat_template`."
            ) from None


def _read_setting(setting: str | None, tokenizer: "PreTrainedTokenizerBase") -> str | None:
    """Reads `chat_template`, which is a template, a file that holds one, or the name of one of the tokenizer's."""
    if setting is None or re.search(r"\{[{%]", setting):
        return setting
    if isinstance(tokenizer.chat_template, dict) and setting in tokenizer.chat_template:
        return tokenizer.chat_template[setting]
    try:
        return Path(setting).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PadlessError(f"`chat_template` is neither a Jinja template nor a UTF-8 file: {error}") from None
