"""Strips passwords, signatures and tokens from all that padless logs or saves."""

import logging
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_HIDDEN = "<hidden>"
_ADDRESS = re.compile(r"[a-z][\w+.:-]*://[^\n]*", re.IGNORECASE)
_USER = re.compile(r"(?P<scheme>\w{1,20})://(?P<user>[^/\s]*)@")
# Clients also quote an address without its host. Punctuation after a query belongs to the sentence.
_QUERY = re.compile(r"\?(?=[\w.%~-]+[=&])([^\s\"'`<>#]*[^\s\"'`<>#.,:;)\]])")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")

# A parameter that grants access, or that changes whenever access is granted again.
_SECRET_PARAMETER = re.compile(
    r"x-(amz|goog|oss|obs|ms)-(?!version|meta|generation).*|q-(ak|sign.*|key-time)"
    r"|.*(signature|secret|credential|passw|hmac|jwt|accesskey|accessid|authoriz).*"
    r"|.*(token|(api|access|auth|private|subscription|resource|rl)[-_]?key)_*"
    r"|(.*[-_])?(sig|sign|auth|pwd|pass|sas|ticket)|session(_?id)?|policy|expires?|expiry|exp|key-?(pair-id|name)"
)
_AZURE_SIGNED_FIELD = re.compile(r"s(v|s|rt|r|p|t|e|ip|pr|i|dd|es|k\w+|[au]+oid|cid)")  # These go with `sig`.
_FILE_NAME = re.compile(r".*\.[a-z]\w{1,7}")
_SHORTEST_ACCESS_CODE = 20

_SECRET_KEY = re.compile(
    r"token|storage_options|(.*_)?((auth|hf|hub|access|api|session|bearer)_token|(api|access|secret)_?key"
    r"|password|secret|credentials|authorization)",
    re.IGNORECASE,
)


def without_secrets(text: str) -> str:
    """Return an address, or a message that quotes some, without passwords, signatures and hub tokens.

    Parameters that choose the object, such as `versionId`, stay.
    """
    if "@" in text:
        text = _USER.sub(_without_user, text)
    if "?" in text:
        text = _QUERY.sub(_without_signature, text)
    return _HUB_TOKEN.sub(_HIDDEN, text)


def _without_user(match: re.Match[str]) -> str:
    # On the web, a user alone may be a token. Elsewhere it may be a bucket, as in `abfs://container@account`.
    is_secret = ":" in match["user"] or match["scheme"].lower() in ("http", "https")
    return f"{match['scheme']}://" if is_secret else match[0]


def _without_signature(match: re.Match[str]) -> str:
    parameters = match[1].split("&")
    names = [unquote(parameter.partition("=")[0]).lower() for parameter in parameters]
    kept = []
    for name, parameter in zip(names, parameters, strict=True):
        is_signed_field = "sig" in names and _AZURE_SIGNED_FIELD.fullmatch(name)
        if not is_signed_field and not _is_secret_parameter(name, parameter.partition("=")[2]):
            kept.append(parameter)
    return f"?{'&'.join(kept)}" if kept else ""


def _is_secret_parameter(name: str, value: str) -> bool:
    if name == "key":  # It is an API's key, or an object's.
        return not _FILE_NAME.fullmatch(value)
    if name == "code":  # It is an access code, or such as a language's.
        return len(value) >= _SHORTEST_ACCESS_CODE
    return _SECRET_PARAMETER.fullmatch(name) is not None


def name_without_secrets(name: str) -> str:
    """Strip a string that is an address. Any other, such as a local path or a template, stays as it is."""
    return without_secrets(name) if _ADDRESS.fullmatch(name) else name


def config_without_secrets(config: object) -> object:
    """Return a copy of nested keys without those that hold secrets, and with every address stripped.

    A secret's value is hidden under other keys too, such as the variable that it was interpolated from.
    """
    secrets = set(_secret_values(config))

    def strip(value: object) -> object:
        if isinstance(value, Mapping):
            return {key: strip(item) for key, item in value.items() if not _is_secret_entry(key, item)}
        if isinstance(value, list | tuple):
            return [strip(item) for item in value]
        if not isinstance(value, str):
            return value
        return _HIDDEN if value in secrets or _HUB_TOKEN.fullmatch(value) else name_without_secrets(value)

    return strip(config)


def _is_secret_entry(key: object, value: object) -> bool:
    if key == "storage_options":
        return True
    # A flag or a number is no secret, and a mapping may be a source that happens to have such a name.
    return isinstance(value, str) and _SECRET_KEY.fullmatch(str(key)) is not None


def _secret_values(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(item, str) and item and _is_secret_entry(key, item):
                yield item
            yield from _secret_values(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secret_values(item)


def strip_error(error: BaseException | None) -> None:
    """Strip, in place, the messages of an error and of those that led to it, since a traceback shows them all."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(map(_stripped_argument, error.args))
        error = error.__cause__ or error.__context__


def _stripped_argument(argument: object) -> object:
    if not isinstance(argument, str | BaseException):
        return argument
    stripped = without_secrets(str(argument))
    return argument if stripped == str(argument) else stripped


class _StrippingRecordFactory:
    """This makes log records as the factory before it did, and strips their messages."""

    def __init__(self) -> None:
        self._make_record = logging.getLogRecordFactory()

    def __call__(self, *arguments: object, **keywords: object) -> logging.LogRecord:
        record = self._make_record(*arguments, **keywords)
        try:
            message = record.getMessage()
        except Exception:  # The handler reports a malformed message.
            return record
        stripped = without_secrets(message)
        if stripped != message:
            record.msg, record.args = stripped, ()
        return record


def strip_all_logs() -> None:
    """Strip what any library logs in this process from now on. Composer, for one, logs `load_path`."""
    if not isinstance(logging.getLogRecordFactory(), _StrippingRecordFactory):
        logging.setLogRecordFactory(_StrippingRecordFactory())
