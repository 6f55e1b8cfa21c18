"""The experiments of docs/accuracy.md."""
