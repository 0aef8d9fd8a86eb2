"""The components whose lifetime is one run."""
