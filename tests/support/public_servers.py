"""Settings for the tests that start public servers with `uvx` or `npx`."""

# The launchers resolve transitive dependencies as of this date, so a later release cannot break the tests.
RESOLUTION_CUTOFF = dict.fromkeys(("UV_EXCLUDE_NEWER", "npm_config_before"), "2027-01-08T00:00:00Z")
