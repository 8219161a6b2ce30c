"""Finding any of several strings in a text, also when the text is still arriving."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator


class Finder:
    """Gemma adds 6,000 tokens, which a regular expression would try one by one."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words = frozenset(words) - {""}
        lengths = defaultdict(set)
        for word in self._words:
            lengths[word[:2]].add(len(word))
        self._lengths = {head: sorted(found, reverse=True) for head, found in lengths.items()}
        heads = "|".join(map(re.escape, sorted(lengths, key=len, reverse=True)))
        self._heads = re.compile(f"(?=({heads}))" if heads else "(?!)")

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Each place where a word starts, with the longest one there. They may overlap."""
        for match in self._heads.finditer(text):
            start = match.start()
            for length in (*self._lengths[match[1]], 1):
                if (word := text[start : start + length]) in self._words:
                    yield start, word
                    break


def unfinished(text: str, words: Iterable[str]) -> int:
    """Where the longest tail of `text` that begins one of `words` starts, or else its length."""
    first = len(text)
    for word in words:
        start = text.find(word[0], max(len(text) - len(word), 0), first)
        while start >= 0 and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1, first)
        if start >= 0:
            first = start
    return first
