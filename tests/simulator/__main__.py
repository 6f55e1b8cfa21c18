"""Runs the seqrec command on a simulated GPU.

python -m tests.simulator sm_90 train small.txt --backend triton --precision bfloat16 --device cpu
"""

import sys

from seqrec.cli.main import main

from . import simulate_device

with simulate_device(sys.argv[1]):
    sys.exit(main(sys.argv[2:]))
