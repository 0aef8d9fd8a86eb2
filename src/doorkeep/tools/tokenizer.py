"""Tokenizes and stems text for the tool search."""

import re
import sqlite3
import unicodedata
from collections.abc import Iterable
from contextlib import closing

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao, kana, Han, Hangul
_TOKEN = re.compile(rf"[^\W_{_UNSPACED_SCRIPTS}]+")
_BIGRAM = re.compile(rf"(?=([{_UNSPACED_SCRIPTS}]{{2}}))")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after also am an and any are as at be been before but by can could d did do does don for from had
        has have he her here his how i if in into is it its just like ll m may me my need no not of ok on one only or
        our please re s she should so some t than that the their them then there these they this those to too us use
        ve want was we were what when where whether which who why will with would you your""",
    )
)


def tokenize_text(text: str) -> list[str]:
    """Return case-folded tokens without accents or English stop words. Scripts without spaces yield bigrams."""
    bigrams = []
    if not text.isascii():
        decomposed_text = unicodedata.normalize("NFKD", text)
        base_characters = (character for character in decomposed_text if unicodedata.category(character)[0] != "M")
        text = unicodedata.normalize("NFC", "".join(base_characters))
        bigrams = _BIGRAM.findall(text)
    return [token for token in _TOKEN.findall(text.casefold()) if token not in _STOP_WORDS] + bigrams


def tokenize_identifier(name: str) -> list[str]:
    return tokenize_text(_CAMEL_CASE_BOUNDARY.sub(" ", name))


def stem_tokens(tokens: Iterable[str]) -> dict[str, str]:
    """Map each of `tokens` to its stem, using SQLite's Porter stemmer."""
    unique_tokens = list(set(tokens))
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE words USING fts5(text, tokenize='porter ascii')")
        database.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(words, instance)")
        database.execute("INSERT INTO words VALUES (?)", [" ".join(unique_tokens)])
        rows = database.execute("SELECT offset, CAST(term AS BLOB) FROM stems")
        return {unique_tokens[offset]: stem.decode(errors="replace") for offset, stem in rows}
