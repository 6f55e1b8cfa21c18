"""seqrec inspect"""

from argparse import Namespace

from ..data.reading import read_interactions
from ..data.statistics import describe
from ..runtime.output import escape_text, show_table


def run(arguments: Namespace) -> None:
    log = read_interactions(arguments.data, **arguments.reading)
    show_table(
        [{"statistic": name, "value": "no times" if value is None else value} for name, value in describe(log).items()]
    )
    for note in log.notes:
        print(escape_text(note))
