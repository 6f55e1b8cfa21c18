"""Static analysis of the Triton backend: machine code, launch counts and host time. Needs no GPU."""
