"""seqrec similar"""

from argparse import Namespace

import pyarrow as pa

from ..data.id_map import IdMap
from .serving import check_output, load_recommender, read_item_filter, write_lists


def run(arguments: Namespace) -> None:
    check_output(arguments)
    recommender = load_recommender(arguments, arguments.directory)
    table = recommender.similar_items(
        arguments.items, arguments.k, allow=read_item_filter(arguments, "allow", recommender)
    )
    rows = IdMap(recommender.item_ids).to_indices(pa.array(arguments.items))
    unknown = [item for item, row in zip(arguments.items, rows, strict=True) if row < 0]
    write_lists(table, arguments, [f"The model has no item {item!r}." for item in unknown])
