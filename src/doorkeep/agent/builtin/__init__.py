"""The host's own tools. Each is one file that declares its effects."""
