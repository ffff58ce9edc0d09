"""Pieces that several families share. No operator is registered here."""
