"""Tile sizes: the user's tuned ones, else the shipped ones, else small ones that fit any GPU."""

import json
import os
import re
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from . import devices


class Tiles(NamedTuple):
    block_m: int  # rows of a program's tile
    block_n: int  # its columns; in a loop over scores, those of one step
    warps: int
    stages: int
    max_registers: int = 255  # per thread. A lower limit lets more programs share a multiprocessor


_ALLOWED_VALUES = (16, 32, 64, 128), (16, 32, 64, 128), (1, 2, 4, 8), (1, 2, 3, 4), range(64, 256)
TileTable = dict[str, Tiles]  # by `make_tile_key`


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def get_tile_width(dim: int) -> int:
    """A power of two, and at least the 16 that a matrix instruction needs."""
    return max(16, 1 << (dim - 1).bit_length())


def get_padded_width(dim: int) -> int:
    """`dim` rounded up, so that a row loads 16 bytes at a time."""
    return (dim + 15) // 16 * 16


def make_tile_key(kernel: str, dim: int, dtype: torch.dtype) -> str:
    return f"{kernel}{'_fp32' if dtype == torch.float32 else ''}/{get_tile_width(dim)}"


def choose_tiles(kernel: str, dim: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    tiles = load_tile_table(devices.get_device_info(device)).get(make_tile_key(kernel, dim, dtype))
    if tiles is not None:
        return tiles
    # Float32 matmuls without tensor cores hold their operands in registers.
    return Tiles(32, 32, 4, 2) if dim <= 32 else Tiles(32, 16, 8, 1) if dim <= 128 else Tiles(16, 16, 8, 1)


@cache
def load_tile_table(device_info: devices.DeviceInfo) -> TileTable:
    return load_shipped_tiles(device_info.architecture) | _load_tuned_tiles(device_info)


def load_shipped_tiles(architecture: str) -> TileTable:
    """`tiles.json` is {architecture: {kernel: {width: tiles}}}. An architecture lists where it differs from "any"."""
    tiles_by_architecture = json.loads(Path(__file__).with_name("tiles.json").read_text())
    return {
        f"{kernel}/{width}": Tiles(*tiles)
        for name in ("any", "amd" if architecture.startswith("gfx") else architecture)
        for kernel, by_width in tiles_by_architecture.get(name, {}).items()
        for widths, tiles in by_width.items()
        for width in widths.split()
    }


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "seqrec"
    return Path(os.environ.get("SEQREC_CACHE") or default).expanduser()


def get_tuned_tiles_path(device_info: devices.DeviceInfo) -> Path:
    """The file that `seqrec check --tune` writes. Each Triton version has its own, since it compiles different code."""
    file_name = re.sub(r"[^\w.]+", "-", f"{device_info.name} triton {version('triton')}.json")
    return get_cache_directory() / "tiles" / file_name


def _load_tuned_tiles(device_info: devices.DeviceInfo) -> TileTable:
    path = get_tuned_tiles_path(device_info)
    try:
        table = {key: Tiles(*tiles) for key, tiles in json.loads(path.read_bytes()).items()}
        for key, tiles in table.items():
            for field, value, allowed in zip(Tiles._fields, tiles, _ALLOWED_VALUES, strict=True):
                if value not in allowed:
                    raise ValueError(f"invalid tile config for {key!r}: {field}={value!r}, expected one of {allowed}")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        warnings.warn(f"seqrec ignores the tiles in {path} ({error}). Run `seqrec check --tune` again.", stacklevel=1)
        return {}
    return table
