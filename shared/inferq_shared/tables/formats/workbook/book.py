"""What a workbook's sheets share: their list, the strings and the number formats."""

from typing import NamedTuple
from xml.parsers import expat

from inferq_shared.tables.formats.workbook import markup
from inferq_shared.tables.formats.workbook.number_formats import NumberFormat, built_in
from inferq_shared.tables.formats.workbook.package import Package


class SheetEntry(NamedTuple):
    title: str
    part: str
    # Its place among the tabs, chart sheets included. Defined names refer to it by this.
    position: int
    visible: bool
    active: bool


class Book:
    def __init__(self, package: Package) -> None:
        self.package = package
        self.part = next(iter(package.related("", "officeDocument")), "xl/workbook.xml")
        self.root = markup.parse(package.read(self.part))
        self.sheets = self._sheets()
        if not self.sheets:
            raise ValueError("it has no worksheet")
        self.date1904 = any(element.flag("date1904") for element in self.root.find_all("workbookPr"))
        self.calculates_on_load = any(element.flag("fullCalcOnLoad") for element in self.root.find_all("calcPr"))
        strings = _SharedStrings()
        if part := self._part("sharedStrings"):
            markup.parse(package.read(part), strings)
        self.strings = strings.items
        self._codes = self._format_codes()
        self._formats: dict[str, NumberFormat] = {}

    def number_format(self, style: str) -> NumberFormat:
        """`style` is a cell's `s` attribute."""
        if style not in self._formats:
            self._formats[style] = NumberFormat(self._codes.get(style, ""), self.date1904)
        return self._formats[style]

    def _part(self, kind: str) -> str | None:
        """Some programs leave out the relationship, and rely on the usual name."""
        parts = [*self.package.related(self.part, kind), f"xl/{kind}.xml"]
        return parts[0] if parts[0] in self.package else None

    def _sheets(self) -> list[SheetEntry]:
        relationships = self.package.relationships(self.part)
        view = self.root.find("bookViews", "workbookView")
        active = int(view.attributes.get("activeTab", 0)) if view else 0
        sheets = []
        for position, element in enumerate(self.root.find_all("sheets", "sheet")):
            attributes = {name.rpartition(":")[2]: value for name, value in element.attributes.items()}
            target = relationships.get(attributes.get("id", ""))
            if target and target.kind == "worksheet":
                title, visible = markup.decode_escapes(attributes["name"]), attributes.get("state", "visible")
                sheets.append(SheetEntry(title, target.part, position, visible == "visible", position == active))
        return sheets

    def _format_codes(self) -> dict[str, str]:
        """By style."""
        if not (part := self._part("styles")):
            return {}
        styles = markup.parse(self.package.read(part))
        codes = built_in.CODES | {
            int(element.attributes["numFmtId"]): markup.decode_escapes(element.attributes.get("formatCode", ""))
            for element in styles.find_all("numFmts", "numFmt")
        }
        ids = (int(element.attributes.get("numFmtId", 0)) for element in styles.find_all("cellXfs", "xf"))
        return {str(style): codes.get(format_id, "") for style, format_id in enumerate(ids)}


class _SharedStrings:
    name = "sst"

    def __init__(self) -> None:
        self.items: list[str] = []
        self._runs: list[str] = []
        # rPh holds a reading aid for Japanese, which is not part of the text.
        self._phonetic = False

    def attach(self, parser: expat.XMLParserType, tree: markup.TreeBuilder) -> None:
        self._parser, self._tree = parser, tree
        parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = self._start, self._end, None

    def _start(self, tag: str, _attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "t" if not self._phonetic:
                self._parser.CharacterDataHandler = self._runs.append
            case "rPh":
                self._phonetic = True

    def _end(self, tag: str) -> None:
        match tag.rpartition(":")[2]:
            case "t":
                self._parser.CharacterDataHandler = None
            case "si":
                self.items.append(markup.decode_escapes("".join(self._runs)))
                self._runs.clear()
            case "rPh":
                self._phonetic = False
            case self.name:
                self._tree.resume()
