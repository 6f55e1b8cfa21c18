"""seqrec rank"""

from argparse import Namespace

from .serving import check_output, load_recommender, write_lists

_MAX_SHOWN_ROWS = 200


def run(arguments: Namespace) -> None:
    check_output(arguments)
    recommender = load_recommender(arguments, arguments.directory)
    log = recommender.read(arguments.data, **arguments.reading)
    table = recommender.rank(log, arguments.candidates, at=arguments.at)
    notes = list(log.notes)
    if not arguments.out and len(table) > _MAX_SHOWN_ROWS:
        notes.append(f"These are {_MAX_SHOWN_ROWS} of {len(table):,} rows. --out writes all.")
        table = table[:_MAX_SHOWN_ROWS]
    write_lists(table, arguments, notes)
