"""Rendering a chat with the model's own template, the same on any day."""

import contextlib
import datetime
import json
import re
import string
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from padless.data.examples.chats.turns import JsonObject, Tools
from padless.util.errors import BadRow, PadlessError, warn_once

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For a tokenizer without a template Foundry uses ChatML, and so do we. Generation stops only on the tokenizer's EOS, so
# that follows each reply.
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>"
    "{{ eos_token if turn.role == 'assistant' and eos_token and eos_token != '<|im_end|>' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# transformers 5 passes only plain data to a template, so the clock is replaced by a macro, on a line of its own. It
# looks each directive up in the table that takes the place of DIRECTIVES.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set directives = DIRECTIVES %}"
    "{% for part in format.split('%%') %}{{ '' if loop.first else '%' }}{% for piece in part.split('%') %}"
    "{% set code = piece[:2] if piece[:2] in directives else piece[:1] %}"
    "{{ piece if loop.first else directives.get(code, '%' ~ code) ~ piece[code | length :] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)
# A marker or a command that a template looks for in a text, as in `'/no_think' in content`.
_SWITCH = re.compile(r"""['"]([<\[/][^'"\s]+)['"] +(?:not +)?in\b|with\(['"]([<\[/][^'"\s]+)['"]""")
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
        self.adds_eos = not self.text and tokenizer.eos_token not in (None, "<|im_end|>")
        self.switches = sorted({tested or affix for tested, affix in _SWITCH.findall(str(self.text))})
        self._variables = {"date_string": f"{date:%d %b %Y}", **variables}
        self._clock = _CLOCK.replace("DIRECTIVES", json.dumps(_date_directives(date)))

    @property
    def effective(self) -> str | dict[str, str]:
        """The template that chats are written with, which is the fallback where there is no `text`."""
        return self.text or _CHATML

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
        clock = ""
        try:
            source = self._tokenizer.get_chat_template(self._override, tools) if self.text else _CHATML
            if "strftime_now" in source:
                clock = self._clock
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=clock + source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **{"tools": tools, **self._variables, **row_variables},
            )
        except jinja2.TemplateSyntaxError as error:
            line = error.lineno - clock.count("\n")
            raise PadlessError(f"The chat template has an error on line {line}: {error}") from None
        except Exception as error:  # A template can fail in any way that Python can.
            raise BadRow(
                f"The chat template refuses this chat: {str(error).rstrip('.')}. Reshape it, or set `chat_template`."
            ) from None


def _date_directives(date: datetime.date) -> dict[str, str]:
    """Returns what each directive of `strftime` writes for this date, by what follows its percent sign."""
    directives = {}
    for flag in ("", "-", "_", "0", "^"):
        for letter in string.ascii_letters:
            with contextlib.suppress(ValueError):  # Some platforms refuse a directive that they lack.
                text = date.strftime(f"%{flag}{letter}")
                if "%" not in text:
                    directives[flag + letter] = text
    return directives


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
