"""Plugins: what they declare, how they are found, and the Host that holds their operators."""
