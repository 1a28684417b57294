"""Reading a spec's text token by token, with the line of every fault."""

import gzip
import math
import re
import zlib
from pathlib import Path

from specs.errors import SpecError

MOST_BYTES = 512 * 2**20
_TOKEN = re.compile(r'\s*([()]|"[^"\n]*"|[^\s()"\[]+(?:\s*\[[^\[\]()]*\])?|\S|)')
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def read_text(path: Path) -> str:
    """The text of a plain or gzipped spec."""
    text = ""
    try:
        if path.stat().st_size <= MOST_BYTES:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
                text = file.read(MOST_BYTES + 1)
    except UnicodeDecodeError as error:
        raise SpecError("is not UTF-8 text") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SpecError(f"is not a whole gzip file: {error}") from error
    if max(len(text), path.stat().st_size) > MOST_BYTES:
        raise SpecError(f"is past the limit of {MOST_BYTES // 2**20} MB")
    return text


def shown(token: str) -> str:
    return repr(token if len(token) <= 40 else f"{token[:40]}...") if token else "the end of the file"


class Scanner:
    """A position in a spec's text, from which tokens are taken."""

    def __init__(self, text: str) -> None:
        pattern = r'"[^"\n]*"|;.*' if '"' in text else ";.*"  # the second is ten times quicker to search for
        self.text = re.sub(pattern, lambda found: found[0] if found[0][0] == '"' else "", text)
        self.position = 0

    def next(self) -> str:
        """Consume and return the next token: a parenthesis, a string, or a word with its indices. It is empty at the
        end."""
        found = _TOKEN.match(self.text, self.position)
        assert found
        self.position = found.end()
        return found[1]

    def peek(self) -> str:
        position = self.position
        token = self.next()
        self.position = position
        return token

    def take(self, pattern: re.Pattern[str]) -> str:
        """Consume and return the text that matches the pattern at this position; empty if none does."""
        if not (found := pattern.match(self.text, self.position)):
            return ""
        self.position = found.end()
        return found[0]

    def expect(self, wanted: str) -> None:
        if (token := self.next()) != wanted:
            raise self.error(f"expected {wanted!r}, found {shown(token)}")

    def command(self) -> str:
        """Consume an opening parenthesis, and return the word after it."""
        self.expect("(")
        return self.next()

    def close(self, opened: int) -> None:
        if (token := self.next()) != ")":
            raise self.error(f"a parenthesis is not closed: expected ')', found {shown(token)}", opened)

    def string(self) -> str:
        if len(token := self.next()) < 2 or token[0] != '"':
            raise self.error(f"expected a string in double quotes, found {shown(token)}")
        return token[1:-1]

    def number(self, token: str) -> float:
        if not _NUMBER.fullmatch(token):
            raise self.error(f"expected a number, found {shown(token)}")
        if not math.isfinite(value := float(token)):
            raise self.error(f"the number {shown(token)} is too large")
        return value

    def seek(self, word: str, start: int) -> None:
        """Move to a word that was read in bulk, so that an error names its line."""
        found = re.compile(rf"[\s(]{re.escape(word).replace(',', ', ?')}(?=[\s()])").search(self.text, start)
        self.position = found.end() if found else start

    def error(self, cause: str, position: int | None = None) -> SpecError:
        line = 1 + self.text.count("\n", 0, self.position if position is None else position)
        return SpecError(f"line {line}: {cause}")
