"""The gate: every call is resolved, validated, decided, recorded and executed here."""
