"""The versions that plugins and caches are checked against."""

VERSION = "0.1.0"

# Raised when a change to the hooks or the declarations would break an existing plugin.
PLUGIN_API = 1
