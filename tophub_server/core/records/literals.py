"""Tuples as Python prints them.

`ast` reads them too, but keeps every other thread waiting for as long as a long one takes.
"""

import ast
import re
import warnings
from typing import Any

_TOKEN = re.compile(
    r"""(?P<string>[ubr]?(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"))"""
    r"|(?P<name>[^\W\d]\w*)|(?P<number>(?:-\s?)?\.?[0-9](?:[eE][+-]|[\w.])*+)|\S"
)
_NAMES = {"None": None, "True": True, "False": False, "null": None, "true": True, "false": False}
_CLOSING = {"(": ")", "[": "]"}
_LONGEST_NUMBER = 1000


def read_literal(text: str) -> Any:
    """Tuples become lists, and a bare name, such as `any_dim`, a string. Raises `ValueError`."""
    outer: list[tuple[list[Any], str, bool]] = []
    items: list[Any] = []
    closing, has_comma, wants_value = "", False, True
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word == "," and not wants_value:
            has_comma = wants_value = True
        elif word == closing:
            value = items if has_comma or word == "]" or not items else items[0]
            items, closing, has_comma = outer.pop()
            items.append(value)
            wants_value = False
        elif word in _CLOSING and wants_value:
            outer.append((items, closing, has_comma))
            items, closing, has_comma = [], _CLOSING[word], False
        elif token.lastgroup and wants_value:
            items.append(_NAMES.get(word, word) if token.lastgroup == "name" else _scalar(word))
            wants_value = False
        else:
            place = f"column {token.start() + 1} has an unexpected {word[:20]!r}"
            raise ValueError(f"{place}; a key holds values, and no expression")
    if outer or not items:
        raise ValueError(f"a {closing!r} is missing at the end" if outer else "it is empty")
    return items if has_comma else items[0]


def _scalar(word: str) -> Any:
    if word[0] == "'" and "\\" not in word:
        return word[1:-1]
    if word[-1] not in "'\"" and len(word) > _LONGEST_NUMBER:
        raise ValueError("a number has too many digits")
    if word.isascii() and word.isdigit() and (word[0] != "0" or word == "0"):
        return int(word)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(word)
    except SyntaxError as error:
        raise ValueError(f"{word[:20]} is no value: {error.msg}") from None
