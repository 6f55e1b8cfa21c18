"""Public data sets by name: downloaded once, checked by hash, and cached."""

import os
import re
from pathlib import Path
from zipfile import Path as ZipPath

from ...errors import SeqrecError

_MOVIELENS = "https://files.grouplens.org/datasets/movielens"
_AMAZON = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"
DATASETS = {  # the URL, and the log's path inside a zip archive
    "ml-100k": (f"{_MOVIELENS}/ml-100k.zip", "ml-100k/u.data"),
    "ml-1m": (f"{_MOVIELENS}/ml-1m.zip", "ml-1m/ratings.dat"),
    "ml-20m": (f"{_MOVIELENS}/ml-20m.zip", "ml-20m/ratings.csv"),
    "amazon-beauty": (f"{_AMAZON}/reviews_Beauty_5.json.gz", None),
}
SHA256 = {
    "ml-100k": "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    "ml-1m": "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    "ml-20m": "96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3",
    "amazon-beauty": "e5925ec99023f1dc9c7d3dff7ef34cfeacd40d1b981b5525e1e4ba9c8abc18fe",
}


def locate_source(source: str) -> Path | ZipPath:
    """Return a file's path, or a data set's, which is downloaded unless the cache has a valid copy."""
    if os.path.isfile(source) or not re.fullmatch(r"[\w-]+", source):
        return Path(source)
    if (name := source.lower()) not in DATASETS:
        raise SeqrecError(f"There is no file or data set {source!r}. The data sets are {', '.join(DATASETS)}.")
    # Both are slow to import.
    import pooch

    from ...kernels.common.tiles import get_cache_directory

    url, archive_path = DATASETS[name]
    path = get_cache_directory() / url.rpartition("/")[2]
    try:
        pooch.retrieve(url, f"sha256:{SHA256[name]}", path.name, path.parent)
    except (OSError, ValueError) as error:
        raise SeqrecError(f"Cannot download {url}: {error}. To work offline, put that file at {path}.") from error
    return ZipPath(path, archive_path) if archive_path else path
