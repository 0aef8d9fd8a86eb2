"""The PostgreSQL schema, as one migration for each version. Never edit a released migration."""

# Entries are `text` and stored results are `bytea`, because `jsonb` and `text` cannot contain a NUL.
_VERSION_1 = """
CREATE TABLE doorkeep_sessions (
    id text PRIMARY KEY, length integer NOT NULL DEFAULT 0, updated timestamptz NOT NULL DEFAULT now(),
    status text NOT NULL DEFAULT 'unfinished', title text, cwd text,
    writer text, writer_until timestamptz NOT NULL, turn float8);
CREATE TABLE doorkeep_entries (
    session text REFERENCES doorkeep_sessions ON DELETE CASCADE, position integer, entry text NOT NULL,
    PRIMARY KEY (session, position));
CREATE TABLE doorkeep_kept (
    session text REFERENCES doorkeep_sessions ON DELETE CASCADE, key bytea, text bytea NOT NULL,
    PRIMARY KEY (session, key))
"""

# task_queue: of the worker that holds the claim, or NULL for a front end's claim.
# is_executing: a worker has started on the run, and has neither ended nor released it.
# crash_count: claims taken over while is_executing, since the run last made progress.
# append_id: identifies the last append, so that a retry can detect that it has committed.
# The constraint rejects claims by version 1 workers, which never expire.
# The triggers set synchronous_commit for each transaction, because a pooler does not preserve a session's settings.
_VERSION_2 = """
ALTER TABLE doorkeep_sessions
    ADD task_queue text, ADD is_executing boolean NOT NULL DEFAULT false,
    ADD crash_count integer NOT NULL DEFAULT 0, ADD append_id text;
UPDATE doorkeep_sessions SET writer = NULL, writer_until = '-infinity' WHERE writer_until = 'infinity';
ALTER TABLE doorkeep_sessions ADD CONSTRAINT doorkeep_worker_needs_upgrade CHECK (writer_until < 'infinity');
CREATE OR REPLACE FUNCTION doorkeep_require_durable_commit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER doorkeep_durable_commit BEFORE INSERT OR UPDATE OR DELETE ON doorkeep_sessions
    EXECUTE FUNCTION doorkeep_require_durable_commit();
CREATE TRIGGER doorkeep_durable_commit BEFORE INSERT OR UPDATE ON doorkeep_kept
    EXECUTE FUNCTION doorkeep_require_durable_commit()
"""

MIGRATIONS = (_VERSION_1, _VERSION_2)
