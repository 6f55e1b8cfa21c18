"""Timed cases of single ops."""
