"""Which of a table's columns names the patient, lesion, site or video of each image."""

from cnn_lab.data.sources.table.columns import Column
from cnn_lab.data.sources.table.labels import ID_HEADING, NO_VALUE, Labels
from cnn_lab.data.spreadsheet import whole_number

LEAST_IDS, LEAST_UNMARKED = 5, 10  # without `id` in its heading, a column of few values is a fact


def id_column(columns: list[Column], labels: list[Labels]) -> Column | None:
    """Of those that plainly hold such an id, the one with the largest groups, of ten or more."""
    found = []
    for column in columns:
        if match := ID_HEADING.fullmatch(column.heading):
            pairs = [pair for pair in zip(group_names(column), labels, strict=True) if pair[0]]
            ids = len({name for name, _ in pairs})
            # Where each class has one id, it only names the class again.
            finer = len(set(pairs)) > len({label for _, label in pairs})
            if finer and (LEAST_IDS if match["id"] else LEAST_UNMARKED) <= ids < len(pairs):
                found.append(
                    (ids < LEAST_UNMARKED, ids + len(labels) - len(pairs), column.position, column)
                )
    return min(found)[-1] if found else None


def group_names(column: Column) -> list[str | None]:
    cells = (whole_number(cell) for cell in column.cells)
    return [None if cell.lower() in NO_VALUE or cell in NO_VALUE else cell for cell in cells]
