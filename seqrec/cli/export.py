"""seqrec export"""

from argparse import Namespace

from ..recommender import Recommender
from ..runtime.output import escape_text


def run(arguments: Namespace) -> None:
    recommender = Recommender.load(arguments.directory, model=arguments.model, device="cpu")
    recommender.export(arguments.file, arguments.k, user_vectors=arguments.user_vectors)
    print(escape_text(f"Wrote {arguments.file}, and its ids to {arguments.file.with_suffix('.ids.json')}."))
