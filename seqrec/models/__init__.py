"""The built-in models, and the components for building custom ones."""

from ..batching.batch import IGNORE as IGNORE
from ..batching.batch import Batch as Batch
from ..config.profile import LogProfile as LogProfile
from ..config.schema import setting as setting
from .base import Footprint as Footprint
from .base import SequenceModel as SequenceModel
from .blocks import Block as Block
from .layers import Stream as Stream
from .registry import *  # noqa: F403
from .task import Task as Task
from .task import Term as Term
