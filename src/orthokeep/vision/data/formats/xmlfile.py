"""An XML file whose elements know their lines."""

import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder

from defusedxml.ElementTree import DefusedXMLParser, ParseError

from orthokeep.errors import InputError
from orthokeep.io.files import read_data, sized

_DEEPEST = 200
_DECLARED = re.compile(rb"""<\?xml[^>]*encoding=["'](?!utf-?8)([\w.-]+)""", re.IGNORECASE)


class XmlFile(TreeBuilder):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._lines, self._depth = path, dict[Element, int](), 0
        self._parser: Any = DefusedXMLParser(target=self)
        declared = _DECLARED.match(sized(path).read_bytes())  # The parser knows few encodings.
        content = read_data(path, declared=declared[1].decode() if declared else "")
        try:
            self._parser.feed(content)
            self.root: Element = self._parser.close()
        except (ParseError, ValueError) as error:
            raise InputError(f"{path}: broken XML: {error}") from error

    def place(self, element: Element) -> str:
        return f"{self.path}: line {self._lines[element]}"

    def number(self, element: Element, key: str, default: str = "") -> float:
        """From a child's text, or from an attribute."""
        child = element.find(key)
        text = (element.get(key) if child is None else child.text) or default
        try:
            return float(text)
        except ValueError:
            place = self.place(element if child is None else child)
            raise InputError(f"{place}: {key} is {text!r}, not a number") from None

    def start(self, tag: Any, attributes: Any, /) -> Element:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise ValueError(f"nested more than {_DEEPEST} deep")
        element = super().start(tag, attributes)
        self._lines[element] = self._parser.parser.CurrentLineNumber
        return element

    def end(self, tag: Any, /) -> Element:
        self._depth -= 1
        return super().end(tag)
