"""The components whose lifetime is the host's, shared by all its runs."""
