"""seqrec compare"""

import json
import sys
from argparse import Namespace

from ..evaluation.comparison import compare_runs
from ..runtime.output import escape_text, show_table


def run(arguments: Namespace) -> None:
    rows, notes = compare_runs(arguments.reference, arguments.others, arguments.k)
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        show_table(rows, f"Test metrics against {arguments.reference}. low and high bound the difference at 95%.")
    for note in notes:
        print(escape_text(note), file=sys.stderr)
