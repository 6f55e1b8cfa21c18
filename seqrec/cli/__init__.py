"""The `seqrec` command."""
