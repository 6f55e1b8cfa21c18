"""Speed and accuracy benchmarks. docs/speed.md and docs/accuracy.md give the commands.

`registry` lists the timed cases of `ops` and `end_to_end`, and `test_speed` runs them.
"""
