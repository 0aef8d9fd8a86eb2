"""Request construction, and context window management."""
