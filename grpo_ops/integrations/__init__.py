"""Adapters for trainers. Each module imports its trainer, so none is imported here."""
