"""Symbols, their inference and JSON; passes, planning and the Executor."""
