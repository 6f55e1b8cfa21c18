"""seqrec demo"""

from argparse import Namespace

from ..data.synthetic import generate_demo_log
from ..recommender import Recommender
from ..runtime.output import show_table
from .report import show_metrics


def run(arguments: Namespace) -> None:
    print(
        "Each generated viewer watches two shows in turn (A3 C7 A4 C8 ...), with one event in ten at random.",
        flush=True,
    )
    settings = {"dim": 32, "dropout": 0.1, "batch_size": 64, "learning_rate": 5e-3, "averaging": 1.0, "epochs": 20}
    recommender = Recommender(**settings | arguments.settings)
    recommender.fit(generate_demo_log(), refit=False, out=arguments.out, progress=True)
    show_metrics(recommender.metrics)
    visitors = {"ana": ["A1", "C5", "A2", "C6"], "ben": ["F9", "B2", "F10", "B3", "F11"], "new": []}
    rows_by_rank = recommender.recommend(visitors, k=3).to_pylist()
    rows: list[dict[str, object]] = [
        {
            "visitor": visitor,
            "watched": " ".join(history) or "nothing yet",
            "recommended": " ".join(row["item_id"] for row in rows_by_rank if row["user_id"] == visitor),
            "from": next(row["source"] for row in rows_by_rank if row["user_id"] == visitor),
        }
        for visitor, history in visitors.items()
    ]
    print()
    show_table(rows)
