"""seqrec evaluate"""

import json
import sys
from argparse import Namespace

from ..runtime.output import escape_text
from .report import show_metrics
from .serving import load_recommender


def run(arguments: Namespace) -> None:
    settings = arguments.settings
    recommender = load_recommender(arguments, arguments.directory)
    log = recommender.read(arguments.data, **arguments.reading)
    for note in log.notes:
        print(escape_text(note), file=sys.stderr)
    metrics = recommender.evaluate(log, **settings)
    if arguments.json:
        print(json.dumps(metrics, indent=2))
        return
    show_metrics(metrics, settings.get("cutoffs", (10,)))
    events = metrics["events"]
    print(
        f"Scored {events['scored']:,} of {events['all']:,} events, of {metrics['users']['test']:,} users. "
        f"The model was trained or chosen on {events['trained_or_chosen_on']:,}."
    )
    if metrics["unknown_events"]:
        misses = metrics["users"]["counted_as_misses"]
        print(
            f"{metrics['unknown_events']:,} events have items that the model lacks; {misses:,} users count as misses."
        )
