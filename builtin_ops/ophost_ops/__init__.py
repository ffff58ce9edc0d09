"""The built-in operators. Each family is a plugin, and uses only the host's public names."""
