"""Timed cases of training and serving, and their PyTorch and RecTools baselines."""
