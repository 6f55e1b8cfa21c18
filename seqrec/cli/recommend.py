"""seqrec recommend"""

from argparse import Namespace

import numpy as np
import pyarrow as pa

from ..data.filters import select_users
from ..data.id_map import IdMap
from ..errors import SeqrecError
from .serving import check_output, load_recommender, read_item_filter, write_lists

_MAX_SHOWN_USERS = 20


def run(arguments: Namespace) -> None:
    check_output(arguments)
    recommender = load_recommender(arguments, arguments.directory)
    item_filters = {name: read_item_filter(arguments, name, recommender) for name in ("allow", "exclude")}
    log = recommender.read(arguments.data, **arguments.reading)
    notes = list(log.notes)
    if arguments.user:
        user_ids = list(dict.fromkeys(arguments.user))
        users = IdMap(log.user_ids).to_indices(pa.array(user_ids))
        if users.min() < 0:
            raise SeqrecError(f"The log has no user {user_ids[users.argmin()]!r}.")
        log = select_users(log, users)
    elif not arguments.out and log.num_users > _MAX_SHOWN_USERS:
        notes.append(
            f"These are {_MAX_SHOWN_USERS} of {log.num_users:,} users. --out writes all, and --user picks some."
        )
        log = select_users(log, np.arange(_MAX_SHOWN_USERS))
    table = recommender.recommend(log, arguments.k, remove_seen=arguments.remove_seen, at=arguments.at, **item_filters)
    if unknown := int((IdMap(recommender.item_ids).to_indices(log.item_ids)[log.items] < 0).sum()):
        notes.append(f"Skipped {unknown:,} events whose items the model does not have.")
    write_lists(table, arguments, notes)
