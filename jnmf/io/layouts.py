"""What is known of a table before it is read: from the caller, or from a format that announces itself."""

import re
from dataclasses import dataclass, replace

from .errors import DamagedFileError

GEO_BEGIN, GEO_END = "!series_matrix_table_begin", "!series_matrix_table_end"
# What a spreadsheet adds to a short line.
PADDING = '\n\t,; "'
FEATURE_COUNTS = ["Geneid", "Chr", "Start", "End", "Strand", "Length"]


@dataclass(frozen=True)
class Layout:
    """`None` leaves a matter to the evidence in the table."""

    header: bool | None = None
    labels: int | tuple[str, ...] | None = None
    drop: tuple[str, ...] = ()
    decimal: str | None = None
    join_labels: bool = True
    # Only a format says these.
    format: str | None = None
    annotations: range = range(0)  # the columns that hold neither the label nor data
    shape: tuple[int, int] | None = None  # of the table below the header, label and annotations included

    def of_format(self, name: str, annotations: int = 0, shape: tuple[int, int] | None = None) -> "Layout":
        """Each of these formats has a header, then one label and some annotations on each row."""
        return replace(
            self,
            header=self.header is not False,
            labels=1 if self.labels is None else self.labels,
            format=name,
            annotations=range(1, 1 + annotations),
            shape=shape,
        )


def recognise_lines(texts: dict[int, str], layout: Layout) -> tuple[dict[int, str], Layout]:
    """The table's lines and layout in a GCT file or a GEO series matrix. Other files are left as they are."""
    opening = next((text.strip(PADDING) for text in texts.values() if not text.isspace()), "")
    lines = [line for line, text in texts.items() if not text.isspace()] if opening[:1] in "#!" else []
    if opening in ("#1.2", "#1.3"):
        sizes = [int(size) for size in re.findall(r"\d+", texts[lines[1]])] if len(lines) > 2 else []
        if len(sizes) != (2 if opening == "#1.2" else 4):
            raise DamagedFileError("it starts as a GCT file, but no sizes and table follow.")
        # Version 1.2 has one annotation, the description. Version 1.3 counts those of rows and of columns.
        rows, columns, annotations, annotation_lines = [*sizes, 1, 0][:4]
        layout = layout.of_format("a GCT file", annotations, (rows, 1 + annotations + columns))
        return {line: texts[line] for line in [lines[2], *lines[3 + annotation_lines :]]}, layout
    if opening.lower().startswith(("!series_", "!sample_")):
        marks = {texts[line].strip(PADDING).lower(): line for line in lines if "!" in texts[line][:2]}
        for mark in (GEO_BEGIN, GEO_END):
            if mark not in marks:
                raise DamagedFileError(f"it starts as a GEO series matrix, but is cut short before {mark}.")
        table = {line: texts[line] for line in lines if marks[GEO_BEGIN] < line < marks[GEO_END]}
        return table, layout.of_format("a GEO series matrix")
    return texts, layout


def recognise_header(names: list[str], layout: Layout) -> Layout:
    """featureCounts is known by its header, since its comment line is often removed."""
    if layout.format is None and names[: len(FEATURE_COUNTS)] == FEATURE_COUNTS:
        return layout.of_format("featureCounts output", len(FEATURE_COUNTS) - 1)
    return layout
