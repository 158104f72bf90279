"""Runs each prefix that rows share once, and no padding."""
